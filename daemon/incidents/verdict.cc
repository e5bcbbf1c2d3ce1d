#include "daemon/incidents/verdict.h"

#include <algorithm>

namespace gradwatch::daemon {
namespace {

// Whether a warning leaves it unsure that the run is unharmed. A spike leaves doubt if the run has
// ended cleanly before the spike healed.
bool LeavesDoubt(const Incident& warning, End end) {
  const Family family = FamilyOf(warning.kind);
  return !warning.healed && (family == Family::kIdle || warning.kind == IncidentKind::kDivergence ||
                             warning.kind == IncidentKind::kReplicaMismatch ||
                             (family == Family::kInstability && end == End::kClean));
}

Verdict VerdictOf(const Incident& incident, End end) {
  const Family family = FamilyOf(incident.kind);
  if (incident.kind == IncidentKind::kCrash) return Verdict::kCrashed;
  if (family == Family::kBlind) return Verdict::kUnwatched;
  if (family == Family::kHalt && !incident.healed) return Verdict::kStalled;
  if (incident.severity != Severity::kCritical) {
    return LeavesDoubt(incident, end) ? Verdict::kUnsure : Verdict::kNoData;
  }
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
  for (const Incident& incident : incidents) verdict = std::max(verdict, VerdictOf(incident, end));
  return verdict;
}

}  // namespace gradwatch::daemon
