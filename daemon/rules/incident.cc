#include "daemon/rules/incident.h"

namespace gradwatch::daemon {

Verdict Judge(std::span<const Incident> incidents, uint64_t steps, bool ended) {
  bool recovered = false;
  for (const Incident& incident : incidents) {
    if (incident.severity != Severity::kCritical) continue;
    if (incident.open) return Verdict::kDiverged;
    recovered = true;
  }
  if (recovered) return Verdict::kRecovered;
  if (steps == 0) return Verdict::kNoData;
  return ended ? Verdict::kFinished : Verdict::kHealthy;
}

}  // namespace gradwatch::daemon
