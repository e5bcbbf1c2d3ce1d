// An incident as each service takes it: within its limits, and with users' names kept from being
// read as markup or mentions.
#pragma once

#include <string>

#include "daemon/incidents/incident.h"
#include "daemon/push/service.h"

namespace gradwatch::daemon {

// Where a reader finds out more.
struct Home {
  static constexpr size_t kMaxPageBytes = 512;

  std::string host;        // The daemon's.
  std::string page;        // A URL with no query. Empty if there is no page.
  std::string data_flags;  // For `gradwatch explain` on that host.
};

std::string BodyFor(const Service& service, const Incident& incident, const Home& home);

}  // namespace gradwatch::daemon
