#include "daemon/rules/incident.h"

#include <algorithm>

namespace gradwatch::daemon {

Verdict Judge(std::span<const Incident> incidents, uint64_t next_sequence, bool ended) {
  Verdict verdict = next_sequence == 0 ? Verdict::kNoData
                    : ended            ? Verdict::kFinished
                                       : Verdict::kHealthy;
  for (const Incident& incident : incidents) {
    const bool halts =
        incident.kind == IncidentKind::kStall || incident.kind == IncidentKind::kRankLost;
    // A restart closes the incidents that an attempt ended in, but that is no recovery.
    const bool stands = incident.open || (ended && incident.kind != IncidentKind::kStall &&
                                          incident.last.sequence + 1 >= next_sequence);
    if (halts && stands) {
      verdict = std::max(verdict, Verdict::kStalled);
    } else if (incident.severity == Severity::kCritical) {
      const bool idle = incident.kind == IncidentKind::kNotLearning;
      verdict = std::max(verdict, !stands ? Verdict::kRecovered
                                  : idle  ? Verdict::kNotLearning
                                          : Verdict::kDiverged);
    }
  }
  return verdict;
}

}  // namespace gradwatch::daemon
