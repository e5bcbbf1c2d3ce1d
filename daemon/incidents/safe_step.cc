#include "daemon/incidents/safe_step.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/rule.h"
#include "daemon/incidents/spikes.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxPrecursors = 6;
// A warning still counts for this many steps after it has ended.
constexpr int64_t kLeadSteps = 200;

// When the incident began. The onset may be before `first`, which never lies in an earlier attempt.
int64_t OnsetOf(const Incident& incident) {
  return std::min(incident.first.sequence, incident.latest.sequence);
}

Point LastCleanOf(const Incident& incident) {
  if (incident.before) return *incident.before;
  const bool came_in_bad =
      incident.first.sequence == 0 && incident.origin.basis == Basis::kParameter;
  return {std::min<int64_t>(OnsetOf(incident), 0) - (came_in_bad ? 2 : 1), Point::kNoStep};
}

bool MayLeadUp(const Incident& warning, int64_t onset) {
  return (FamilyOf(warning.kind) == Family::kEarlyWarning || warning.recurs()) &&
         (!warning.healed || warning.last.sequence + kLeadSteps >= onset);
}

// Whether `warning` had passed its limit when `critical` began, and had at most only just ended.
bool LedUpTo(const Incident& warning, const Incident& critical) {
  if (critical.severity != Severity::kCritical || &warning == &critical ||
      !MayLeadUp(warning, OnsetOf(critical)) ||
      warning.crossed.value_or(OnsetOf(warning)) > OnsetOf(critical) ||
      warning.raised.sequence > critical.last.sequence) {
    return false;
  }
  // A spike that began on one rank has reached all ranks' weights.
  const auto ranks_of = [](const Incident& each) {
    return FamilyOf(each.kind) == Family::kInstability ? std::vector<uint32_t>()
                                                       : each.origin.ranks;
  };
  const std::vector<uint32_t> ranks = ranks_of(critical);
  if (!ranks_of(warning).empty()) {
    // An incident of the whole job, such as a divergence, is on every rank.
    return ranks.empty() ? critical.harmful
                         : std::ranges::count(ranks, warning.origin.ranks[0]) > 0;
  }
  const bool bad_data =
      critical.origin.basis == Basis::kReceived && ModuleOf(critical.origin.tensor) == kModelInput;
  const bool one_sample = FamilyOf(critical.kind) == Family::kNonFinite &&
                          critical.origin.batch.sample && warning.healed;
  return critical.harmful && !bad_data && !one_sample;
}

// The last step before `harm`, before the harms that turned into it, and before what led up to
// them.
Point PointBeforeAllOf(const Incident& harm, std::span<const Incident> incidents) {
  std::vector<const Incident*> chain;
  for (const Incident& other : incidents) {
    if (other.harmful && other.healed && !other.is_doubt() &&
        OnsetOf(other) <= harm.last.sequence) {
      chain.push_back(&other);
    }
  }
  std::ranges::sort(chain, std::greater(), [](auto* each) { return each->last.sequence; });
  chain.insert(chain.begin(), &harm);
  Point earliest = LastCleanOf(harm);
  int64_t onset = OnsetOf(harm);
  for (const Incident* const each : chain) {
    // A harm that ended just as a standing harm began has only turned into the standing harm.
    if (each != &harm && each->last.sequence + Rule::kClearSteps <= onset) break;
    onset = std::min(onset, OnsetOf(*each));
    earliest = std::min(earliest, LastCleanOf(*each));
    if (each->severity != Severity::kCritical) continue;
    for (const Incident& warning : incidents) {
      if (LedUpTo(warning, *each)) earliest = std::min(earliest, LastCleanOf(warning));
    }
  }
  return earliest;
}

// The incident as an attempt that resumes after the step `last` inherits it. Empty if the incident
// does not concern that attempt.
std::optional<Incident> Bequeathed(const Incident& incident, std::span<const Incident> all,
                                   int64_t last) {
  if (incident.severity == Severity::kInfo || FamilyOf(incident.kind) == Family::kHalt) {
    return std::nullopt;
  }
  const bool critical = incident.severity == Severity::kCritical;
  const bool under_way = OnsetOf(incident) <= last && incident.last.sequence >= last;
  Incident left = incident;
  if (incident.stands() || (incident.harmful && critical && under_way)) {
    left.before = PointBeforeAllOf(incident, all);
    // A warning that its heirs did not carry on is not held against them for ever.
    const bool lapsed = !critical && incident.last.sequence < 0 && last > kLeadSteps;
    if (left.before->sequence >= last || lapsed) return std::nullopt;
    left.healed = false;
    left.open = true;
  } else if (!critical && FamilyOf(incident.kind) != Family::kBlind &&
             incident.raised.sequence <= last && incident.last.sequence + kLeadSteps > last) {
    left.before = LastCleanOf(incident);
    left.open = (!incident.healed && incident.last.sequence >= 0) || under_way;
    left.healed = true;
    left.last.sequence = std::min(incident.last.sequence, last);
  } else {
    return std::nullopt;
  }
  for (int64_t* const sequence :
       {&left.first.sequence, &left.latest.sequence, &left.raised.sequence, &left.last.sequence,
        &left.before->sequence, &left.holds_until}) {
    *sequence -= last + 1;
  }
  if (left.crossed) *left.crossed -= last + 1;
  for (Spike& spike : left.origins) spike.sequence -= last + 1;
  left.precursors.clear();
  return left;
}

}  // namespace

struct Past::Generation {
  std::string attempt;
  Point at;
  std::vector<Incident> incidents;
  Past earlier;
};

Past Past::Extend(std::string attempt, std::span<const Incident> own, Point at) const {
  const std::vector<Incident> all = With(own);
  std::vector<Incident> left;
  for (const Incident& incident : all) {
    if (auto each = Bequeathed(incident, all, at.sequence)) left.push_back(*std::move(each));
  }
  Past past;
  past.latest_ =
      std::make_shared<Generation>(Generation{std::move(attempt), at, std::move(left), *this});
  return past;
}

std::span<const Incident> Past::incidents() const {
  return latest_ ? latest_->incidents : std::span<const Incident>();
}

std::vector<Incident> Past::With(std::span<const Incident> own) const {
  std::vector<Incident> all;
  for (const Incident& inherited : incidents()) {
    const auto carries_on = [&](const Incident& each) { return inherited.HasId(each.continues); };
    if (std::ranges::none_of(own, carries_on)) all.push_back(inherited);
  }
  all.insert(all.end(), own.begin(), own.end());
  return all;
}

SafeStep Past::Name(Point point) const {
  SafeStep safe{.sequence = point.sequence};
  for (const Generation* each = latest_.get(); each != nullptr && point.sequence < 0;
       each = each->earlier.latest_.get()) {
    if (point.sequence == -1 && point.step == Point::kNoStep) point.step = each->at.step;
    point.sequence += each->at.sequence + 1;
    safe.attempt = each->attempt;
  }
  if (point.step == Point::kNoStep || point.sequence < 0) return {.sequence = safe.sequence};
  safe.step = point.step;
  return safe;
}

Incident CarriedOn(const Incident& inherited, Point first) {
  Incident incident = inherited;
  incident.continues = inherited.id;
  incident.other_ids.clear();
  incident.rerun.reset();
  incident.open = true;
  incident.healed = false;
  incident.last = first;
  // The same steps may have to be taken again before the trouble shows.
  incident.holds_until = std::max(inherited.raised.sequence, inherited.holds_until);
  const bool had_begun = OnsetOf(inherited) < 0;
  incident.same_episode = had_begun && inherited.severity != Severity::kCritical;
  if (incident.same_episode) {
    incident.first.sequence = incident.raised.sequence = 0;
    return incident;
  }
  incident.first = incident.raised = incident.latest = first;
  incident.spikes = 1;
  incident.origin = {};
  incident.origins.clear();
  incident.needs_restart = had_begun;
  if (!had_begun) {
    incident.severity = Severity::kWarning;
    incident.advice = "nothing if the trouble does not come back";
  }
  if (!inherited.continues.empty() && !inherited.same_episode) return incident;
  incident.began = absl::StrCat("before this attempt, which resumed from weights that ",
                                had_begun ? "were" : "may have been", " harmed: attempt ",
                                inherited.attempt, " had ", std::string(NameOf(inherited.kind)),
                                " from step ", inherited.first.step);
  incident.evidence = "in that attempt, " + inherited.evidence;
  return incident;
}

std::optional<Point> SafePointOf(std::span<const Incident> incidents, Doubts doubts) {
  std::optional<Point> safe;
  for (const Incident& harm : incidents) {
    if (!harm.stands() || (harm.is_doubt() && doubts == Doubts::kAside)) continue;
    const Point before = PointBeforeAllOf(harm, incidents);
    safe = std::min(before, safe.value_or(before));
  }
  return safe;
}

int64_t ReachOf(std::span<const Incident> incidents, int64_t now) {
  int64_t reach = now;
  for (const Incident& each : incidents) {
    if (each.stands() || (each.harmful && each.last.sequence + Rule::kClearSteps > now)) {
      reach = std::min(reach, PointBeforeAllOf(each, incidents).sequence);
    }
    if (MayLeadUp(each, now)) reach = std::min(reach, LastCleanOf(each).sequence);
  }
  return reach;
}

void MarkSafeSteps(std::span<Incident> incidents, const PastSource& read_past) {
  if (incidents.empty()) return;
  const Past past = read_past ? read_past() : Past();
  const std::vector<Incident> all = past.With(incidents);
  const std::optional<Point> limit = SafePointOf(all, Doubts::kCount);
  const std::optional<Point> harmed_after = SafePointOf(all, Doubts::kAside);
  int64_t restart_from = INT64_MAX;
  for (const Incident& incident : all) {
    if (incident.stands() && incident.needs_restart) {
      restart_from = std::min(restart_from, incident.first.sequence);
    }
  }
  for (size_t i = 0; i < incidents.size(); ++i) {
    Incident& incident = incidents[i];
    const Point own = LastCleanOf(incident);
    incident.safe = past.Name(std::min(own, limit.value_or(own)));
    // An incident that ended only as it turned into another harm has not recovered.
    incident.after_harm = restart_from <= incident.last.sequence ||
                          (incident.needs_restart && harmed_after && *harmed_after <= own);
    incident.shared_note = SharedNote(incident, all);
    incident.precursors.clear();
    if (incident.severity != Severity::kCritical) continue;
    for (const Incident& warning : all) {
      if (incident.precursors.size() == kMaxPrecursors ||
          !LedUpTo(warning, all[all.size() - incidents.size() + i])) {
        continue;
      }
      const Point first{std::max<int64_t>(warning.first.sequence, 0), warning.first.step};
      incident.precursors.push_back(
          {warning.id, warning.kind, first, warning.origin, warning.spikes});
    }
  }
}

}  // namespace gradwatch::daemon
