#include "daemon/incidents/safe_step.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "daemon/incidents/rule.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxPrecursors = 6;

// Whether `warning` was under way when `critical` began, or had only just ended.
bool LedUpTo(const Incident& warning, const Incident& critical) {
  constexpr uint64_t kLeadSteps = 200;
  if (critical.severity != Severity::kCritical || &warning == &critical ||
      (FamilyOf(warning.kind) != Family::kOmen && !warning.recurs()) ||
      warning.first.sequence > critical.first.sequence ||
      warning.raised.sequence > critical.last.sequence ||
      (warning.healed && warning.last.sequence + kLeadSteps < critical.first.sequence)) {
    return false;
  }
  const std::vector<uint32_t>& ranks = critical.origin.ranks;
  if (!warning.origin.ranks.empty()) {
    // An incident of the whole job, such as a divergence, is on every rank.
    return ranks.empty() ? critical.harmful
                         : std::ranges::count(ranks, warning.origin.ranks[0]) > 0;
  }
  const bool bad_data =
      critical.origin.basis == Basis::kReceived && ModuleOf(critical.origin.tensor) == kModelInput;
  const bool one_sample = critical.origin.batch.sample && warning.healed;
  return critical.harmful && !bad_data && !one_sample;
}

// Of the harms that stand and what led up to them, the one that reaches back furthest.
const Incident* EarliestHarm(std::span<const Incident> incidents) {
  std::vector<const Incident*> harms;
  for (const Incident& incident : incidents) {
    if (incident.harmful) harms.push_back(&incident);
  }
  std::sort(harms.begin(), harms.end(), [](const Incident* a, const Incident* b) {
    return std::pair(a->healed, b->last.sequence) < std::pair(b->healed, a->last.sequence);
  });
  const Incident* earliest = nullptr;
  uint64_t onset = UINT64_MAX;
  for (const Incident* harm : harms) {
    // One that ended just as a standing harm began has only turned into that.
    if (harm->healed && harm->last.sequence + Rule::kClearSteps <= onset) break;
    onset = std::min(onset, harm->first.sequence);
    if (earliest == nullptr || harm->before < earliest->before) earliest = harm;
    if (harm->severity != Severity::kCritical) continue;
    for (const Incident& warning : incidents) {
      if (warning.before < earliest->before && LedUpTo(warning, *harm)) earliest = &warning;
    }
  }
  return earliest;
}

}  // namespace

void Past::Add(std::span<const Incident> incidents) {
  Attempt attempt{SafeStepOf(incidents, [this] { return *this; }).value_or(SafeStep{})};
  if (attempt.safe.step && attempt.safe.attempt.empty()) {
    attempt.safe.attempt = incidents.front().attempt;
  }
  std::copy_if(incidents.begin(), incidents.end(), std::back_inserter(attempt.harms),
               [](const Incident& incident) { return incident.harmful && !incident.healed; });
  if (attempts_.size() == kMaxAttempts) attempts_.erase(attempts_.begin());
  attempts_.push_back(std::move(attempt));
}

std::span<const Incident> Past::HarmsAt(int64_t first_step) const {
  if (attempts_.empty() || !attempts_.back().Touched(first_step)) return {};
  return attempts_.back().harms;
}

std::optional<SafeStep> Past::SourceOf(const Incident& harm) const {
  const int64_t first_step = harm.first.step - static_cast<int64_t>(harm.first.sequence);
  // Weights that are not finite on arrival come from some harmed attempt, whatever the numbers say.
  const bool proven = harm.origin.basis == Basis::kParameter && harm.first.sequence == 0;
  const bool renumbered = harm.relative || first_step <= 1;
  for (auto attempt = attempts_.rbegin(); attempt != attempts_.rend(); ++attempt) {
    if (renumbered ? proven && attempt->safe.step : attempt->Touched(first_step)) {
      return attempt->safe;
    }
    if (!proven) break;
  }
  return std::nullopt;
}

std::optional<SafeStep> SafeStepOf(std::span<const Incident> incidents, const PastSource& past) {
  const Incident* const harm = EarliestHarm(incidents);
  if (harm == nullptr) return std::nullopt;
  if (harm->before || !past) return SafeStep{harm->before};
  return past().SourceOf(*harm).value_or(SafeStep{});
}

void MarkSafeSteps(std::span<Incident> incidents, const PastSource& past) {
  const std::optional<SafeStep> limit = SafeStepOf(incidents, past);
  uint64_t restart_from = UINT64_MAX;
  for (const Incident& incident : incidents) {
    if (incident.harmful && incident.needs_restart && !incident.healed) {
      restart_from = std::min(restart_from, incident.first.sequence);
    }
  }
  for (Incident& incident : incidents) {
    const bool limited = limit && (!limit->attempt.empty() || limit->step < incident.before);
    incident.safe = limited ? *limit : SafeStep{incident.before};
    incident.after_harm = restart_from <= incident.last.sequence;
    incident.precursors.clear();
    if (incident.severity != Severity::kCritical) continue;
    for (const Incident& warning : incidents) {
      if (incident.precursors.size() == kMaxPrecursors || !LedUpTo(warning, incident)) continue;
      incident.precursors.push_back(
          {warning.id, warning.kind, warning.first, warning.origin, warning.spikes});
    }
  }
}

}  // namespace gradwatch::daemon
