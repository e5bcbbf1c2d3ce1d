#include "daemon/incidents/verdict.h"

#include <algorithm>

namespace gradwatch::daemon {
namespace {

Verdict VerdictOf(const Incident& incident) {
  const Family family = FamilyOf(incident.kind);
  if (incident.kind == IncidentKind::kCrash) return Verdict::kCrashed;
  if (family == Family::kBlind) return Verdict::kUnwatched;
  if (family == Family::kHalt && !incident.healed) return Verdict::kStalled;
  if (incident.severity != Severity::kCritical) return Verdict::kNoData;
  if (incident.healed) return Verdict::kRecovered;
  return family == Family::kIdle ? Verdict::kNotLearning : Verdict::kDiverged;
}

}  // namespace

Verdict VerdictOf(std::span<const Incident> incidents, uint64_t next_sequence, End end) {
  Verdict verdict = next_sequence == 0      ? Verdict::kNoData
                    : end == End::kClean    ? Verdict::kFinished
                    : end == End::kCutShort ? Verdict::kInterrupted
                    : end == End::kUnheard  ? Verdict::kUnwatched
                                            : Verdict::kHealthy;
  for (const Incident& incident : incidents) verdict = std::max(verdict, VerdictOf(incident));
  return verdict;
}

}  // namespace gradwatch::daemon
