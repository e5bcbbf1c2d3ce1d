#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// An incident's labels, alike in /metrics and in what is pushed. They are empty where unknown.
inline std::vector<std::pair<std::string, std::string>> LabelsOf(const Incident& incident) {
  const Origin origin = incident.origin.Named();
  return {{"attempt", incident.attempt},
          {"kind", std::string(NameOf(incident.kind))},
          {"severity", std::string(NameOf(incident.severity))},
          {"rank", origin.ranks.empty() ? "" : absl::StrCat(origin.ranks.front())},
          {"host", origin.host},
          {"phase", origin.phase == Phase::kUnknown ? "" : std::string(NameOf(origin.phase))},
          {"tensor", origin.tensor}};
}

}  // namespace gradwatch::daemon
