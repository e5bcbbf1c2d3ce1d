#include "daemon/ingest/incident_feed.h"

#include "absl/strings/str_cat.h"
#include "daemon/views/incident_json.h"

namespace gradwatch::daemon {
namespace {

// A hash of what matters in an incident. The last step is left out, or an open incident would be
// sent again at every step.
uint64_t Gist(const Incident& incident) {
  const int flags = static_cast<int>(incident.open) << 2 | static_cast<int>(incident.harmful) << 1 |
                    static_cast<int>(incident.healed);
  return StableHash(absl::StrCat(
      static_cast<int>(incident.kind), " ", static_cast<int>(incident.severity), " ", flags, " ",
      incident.spikes, " ", incident.origin.heard, " ", incident.safe.step.value_or(0), " ",
      incident.rerun ? static_cast<int>(incident.rerun->outcome) : -1,
      incident.checkpoint ? incident.checkpoint->path : ""));
}

News NewsOf(const Incident& incident) {
  return {.id = incident.id,
          .json = IncidentAsJson(incident),
          .stops = incident.stops(),
          .pending = incident.open && incident.harmful &&
                     FamilyOf(incident.kind) == Family::kInstability &&
                     incident.severity != Severity::kCritical};
}

}  // namespace

Ack IncidentFeed::Tell(Attempt& attempt, bool what_to_keep) {
  Ack ack{.step_offset = attempt.start() ? attempt.start()->step_offset : 0};
  if (!told_file_) ack.unheard_file = attempt.unheard_file();
  told_file_ |= !ack.unheard_file.empty();
  if (what_to_keep) ack.keep = attempt.WhatToKeep();
  if (revision_ != attempt.revision()) {
    const std::span<const Incident> incidents = attempt.incidents();
    told_.resize(incidents.size());
    for (size_t i = 0; i < incidents.size(); ++i) {
      const uint64_t gist = Gist(incidents[i]);
      if (gist == told_[i]) continue;
      if (ack.incidents.size() == kMaxNewsInAck) return ack;
      told_[i] = gist;
      ack.incidents.push_back(NewsOf(incidents[i]));
    }
    revision_ = attempt.revision();
  }
  ack.judged = attempt.row().next_sequence;
  return ack;
}

}  // namespace gradwatch::daemon
