#include "daemon/incidents/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "daemon/incidents/spikes.h"
#include "daemon/incidents/verdict.h"

namespace gradwatch::daemon {
namespace {

// Whether a finding is a worse story than the open incident's, with a start and so an origin of its
// own, which must not be hidden.
bool BeginsAnew(const Finding& finding, const Incident& open) {
  if (open.spikes > 1) return finding.severity > open.severity;
  return FamilyOf(finding.kind) == Family::kNonFinite &&
         finding.first.sequence > open.first.sequence &&
         (finding.severity > open.severity || (finding.harmful && !open.harmful));
}

bool IsUnstable(const Finding& finding) { return FamilyOf(finding.kind) == Family::kInstability; }

std::optional<Point> EarlierOf(const std::optional<Point>& a, const std::optional<Point>& b) {
  return SequenceOf(a) <= SequenceOf(b) ? a : b;
}

}  // namespace

Engine::Engine(Subject subject, std::vector<std::unique_ptr<Rule>> rules, Overrides overrides)
    : subject_(std::move(subject)), overrides_(std::move(overrides)) {
  for (std::unique_ptr<Rule>& rule : rules) slots_.push_back({std::move(rule)});
}

void Engine::Restore(std::vector<Incident> incidents) {
  incidents_ = std::move(incidents);
  for (size_t i = 0; i < incidents_.size(); ++i) {
    Slot* const slot = SlotOf(incidents_[i]);
    if (!incidents_[i].open || slot == nullptr) continue;
    slot->open = i;
    slot->rule->Recall(incidents_[i]);
  }
  MarkSafeSteps(incidents_, subject_.past);
  NameCheckpoint(incidents_, subject_.checkpoints);
}

Engine::Slot* Engine::SlotOf(const Incident& incident) {
  const auto slot =
      std::ranges::find(slots_, incident.rule, [](const Slot& each) { return each.rule->name(); });
  return slot == slots_.end() ? nullptr : &*slot;
}

void Engine::Inherit() {
  past_ = subject_.past();
  for (const Incident& each : past_.incidents()) {
    Slot* const slot = SlotOf(each);
    if (slot == nullptr || !each.open || each.first.sequence >= 0) continue;
    if (each.severity == Severity::kCritical) {
      slot->rule->Inherit(each);
    } else if (FamilyOf(each.kind) == Family::kEarlyWarning && !slot->open) {
      slot->rule->Recall(each);
    }
  }
}

void Engine::Learn(const ClosedStep& ancestors_step) {
  for (Slot& slot : slots_) {
    if (slot.rule->inherits()) slot.rule->Check(ancestors_step);
  }
}

void Engine::Resume(const Resumption& resumption) {
  for (Slot& slot : slots_) slot.rule->Resume(resumption);
}

// What was under way at the point of the resume goes on, until its rule has seen it clear.
void Engine::CarryOn(const ClosedStep& first) {
  for (const Incident& each : past_.incidents()) {
    Slot* const slot = SlotOf(each);
    if (slot == nullptr || slot->open || !each.open || overrides_.silenced.contains(each.kind)) {
      continue;
    }
    // A step that is not finite tells its own story, with an origin.
    const bool told_anew = FamilyOf(each.kind) == Family::kNonFinite && first.overflow();
    const bool of_that_attempt =
        !slot->rule->inherits() || each.kind == IncidentKind::kResumeMismatch;
    if (told_anew || (of_that_attempt && !each.stands())) continue;
    slot->open = Add(CarriedOn(each, PointOf(first)), first);
    changed_.insert(*slot->open);
  }
}

void Engine::Relearn(const ClosedStep& step) {
  for (Slot& slot : slots_) {
    if (latest_ && step.sequence == latest_->sequence + 1) {
      slot.rule->Resolve(step.previous_applied);
    }
    const Answer answer = slot.rule->Check(step);
    HoldOpenWhatIsJoined(slot, answer);
    if (const Finding* const finding = std::get_if<Finding>(&answer)) {
      slot.joined = EpisodeToJoin(slot, *finding);
    } else if (std::holds_alternative<Clear>(answer) && slot.open &&
               step.sequence > std::max(incidents_[*slot.open].last.sequence,
                                        incidents_[*slot.open].holds_until)) {
      ++slot.clear_steps;
    }
  }
  latest_ = step;
}

void Engine::OnStep(const ClosedStep& step) {
  if (!latest_ && step.finished) CarryOn(step);
  if (latest_ && step.sequence == latest_->sequence + 1) Resolve(step.previous_applied);
  StepRow at = step;
  if (!step.finished && latest_) {
    // The process was never told the step's number.
    at.step = latest_->step + step.sequence - latest_->sequence;
    at.relative = latest_->relative;
  }
  for (Slot& slot : slots_) {
    Answer answer = slot.rule->Check(step);
    HoldOpenWhatIsJoined(slot, answer);
    if (Finding* const finding = std::get_if<Finding>(&answer)) {
      if (finding->first.sequence == step.sequence) finding->first = PointOf(at);
      Raise(slot, std::move(*finding), at);
      NoteSpike(slot, step);
    } else if (slot.open && std::holds_alternative<Clear>(answer) &&
               step.sequence > incidents_[*slot.open].holds_until) {
      ++slot.clear_steps;
    }
  }
  // Incidents close only after all rules have run, since one rule's finding may extend another's
  // incident.
  for (Slot& slot : slots_) {
    if (slot.clear_steps >= slot.rule->clear_steps()) Close(slot, /*healed=*/true);
  }
  if (step.finished) latest_ = at;
}

// Each spike has an origin. A later step of the same spike gets an origin too, if it has a row that
// is nearly as odd as the last origin's. Less odd rows are only the hardest rows for weights that
// have just been shaken.
void Engine::NoteSpike(const Slot& slot, const ClosedStep& step) {
  constexpr int64_t kStepsToRaise = 3;
  const std::optional<size_t> open = (slot.joined != nullptr ? *slot.joined : slot).open;
  if (!step.spike || !open || !IsUnstable(incidents_[*open])) return;
  Incident& incident = incidents_[*open];
  const int64_t told = incident.origins.empty() ? INT64_MIN : incident.origins.back().sequence;
  const bool begins =
      told < incident.latest.sequence && step.sequence <= incident.latest.sequence + kStepsToRaise;
  const bool is_another = step.spike->in_batch() && !incident.origins.empty() &&
                          incident.origins.back().in_batch() &&
                          10 * step.spike->outlier.row > incident.origins.back().outlier.row;
  if (told == step.sequence || !(begins || is_another)) return;
  Spike spike = *step.spike;
  spike.step = step.step;
  AddSpike(incident, spike);
  changed_.insert(*open);
}

void Engine::OnTime(const Roster& roster, Seconds now, double wall_time) {
  for (Slot& slot : slots_) {
    Answer answer = slot.rule->CheckTime(roster, latest_, now);
    if (Finding* const finding = std::get_if<Finding>(&answer)) {
      StepRow at = latest_.value_or(StepRow{});
      at.sequence = finding->first.sequence;
      at.step = finding->first.step;
      at.time = wall_time;
      Raise(slot, std::move(*finding), at);
    } else if (std::holds_alternative<Clear>(answer)) {
      Close(slot, /*healed=*/true);
    }
  }
}

void Engine::Resolve(Applied applied) {
  for (Slot& slot : slots_) {
    std::optional<Finding> finding = slot.rule->Resolve(applied);
    if (finding && latest_) Raise(slot, *std::move(finding), *latest_);
  }
}

void Engine::AmendOrigin(int64_t sequence, const Origin& origin) {
  for (size_t i = 0; i < incidents_.size(); ++i) {
    Incident& incident = incidents_[i];
    if (FamilyOf(incident.kind) != Family::kNonFinite || incident.first.sequence != sequence)
      continue;
    incident.origin = Combine(incident.origin, origin);
    changed_.insert(i);
  }
}

void Engine::NoteRerun(const Rerun& rerun) {
  constexpr size_t kMaxWaiting = 64;
  // Every rank reports the rerun, and one rank may be a batch behind another.
  Rerun& known = reruns_.try_emplace(rerun.sequence, rerun).first->second;
  if (known.outcome == Rerun::Outcome::kPending) known = rerun;
  for (size_t i = 0; i < incidents_.size(); ++i) {
    Incident& incident = incidents_[i];
    if (FamilyOf(incident.kind) != Family::kNonFinite ||
        std::cmp_not_equal(incident.first.sequence, rerun.sequence))
      continue;
    incident.rerun = known;
    changed_.insert(i);
  }
  if (reruns_.size() > kMaxWaiting) reruns_.erase(reruns_.begin());
}

bool Engine::ReviewCheckpoints() {
  std::vector<std::pair<std::optional<NamedCheckpoint>, bool>> named;
  named.reserve(incidents_.size());
  for (const Incident& each : incidents_)
    named.emplace_back(each.checkpoint, each.awaits_checkpoint);
  NameCheckpoint(incidents_, subject_.checkpoints);
  for (size_t i = 0; i < incidents_.size(); ++i) {
    const Incident& each = incidents_[i];
    if (named[i] != std::pair(each.checkpoint, each.awaits_checkpoint)) changed_.insert(i);
  }
  return !changed_.empty();
}

int64_t Engine::Horizon() const {
  // The next step's loss may show that the latest update did harm.
  int64_t horizon = PointAfter(latest_).sequence - 2;
  for (const Slot& slot : slots_) horizon = std::min(horizon, slot.rule->reach());
  return ReachOf(past_.With(incidents_), horizon);
}

std::optional<int64_t> Engine::Suspect() const {
  if (overrides_.silenced.contains(IncidentKind::kDivergence)) return std::nullopt;
  for (const Slot& slot : slots_) {
    if (const std::optional<int64_t> sound = slot.rule->suspects()) return sound;
  }
  return std::nullopt;
}

void Engine::OnEnd(Applied last_applied) {
  Resolve(last_applied);
  for (Slot& slot : slots_) {
    if (slot.clear_steps == 0) continue;
    const Incident& incident = incidents_[*slot.open];
    if (!incident.harmful || incident.severity != Severity::kCritical) Close(slot, /*healed=*/true);
  }
  if (!latest_ || VerdictOf(incidents_, 1, End::kClean) >= Verdict::kUnsure) return;
  for (Slot& slot : slots_) {
    if (auto finding = slot.rule->AtEnd()) Raise(slot, *std::move(finding), *latest_);
  }
}

void Engine::CloseAll() {
  for (Slot& slot : slots_) Close(slot, /*healed=*/false);
}

std::vector<Measure> Engine::measures() const {
  std::vector<Measure> all;
  for (const Slot& slot : slots_) {
    const std::vector<Measure> own = slot.rule->measures();
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

std::vector<std::string_view> Engine::unseen() const {
  std::vector<std::string_view> all;
  for (const Slot& slot : slots_) {
    if (const std::string_view signal = slot.rule->unseen(); !signal.empty()) all.push_back(signal);
  }
  return all;
}

std::vector<std::string> Engine::TakeNotices(bool ended) {
  std::vector<std::string> all;
  for (Slot& slot : slots_) {
    if (std::string notice = slot.rule->TakeNotice(ended); !notice.empty()) {
      all.push_back(std::move(notice));
    }
  }
  return all;
}

std::set<size_t> Engine::Settle() {
  if (changed_.empty()) return {};
  MarkSafeSteps(incidents_, subject_.past);
  ReviewCheckpoints();
  return std::exchange(changed_, {});
}

void Engine::Raise(Slot& slot, Finding finding, const StepRow& at) {
  if (overrides_.silenced.contains(finding.kind)) return;
  slot.joined = EpisodeToJoin(slot, finding);
  if (slot.joined != nullptr) return Join(*slot.joined, finding, at);
  if (const auto chosen = overrides_.severities.find(finding.kind);
      chosen != overrides_.severities.end() && finding.severity != Severity::kInfo) {
    finding.severity = chosen->second;
  }
  if (slot.open && BeginsAnew(finding, incidents_[*slot.open])) {
    const Incident& ended = incidents_[*slot.open];
    Close(slot, /*healed=*/!ended.harmful || ended.spikes > 1);
  }
  const bool is_new = !slot.open;
  if (is_new) slot.open = ExtendSeries(*slot.rule, finding, at);
  if (!slot.open) slot.open = Begin(*slot.rule, finding, at);
  slot.clear_steps = 0;
  Incident& incident = incidents_[*slot.open];
  const Incident was = incident;
  Revise(incident, std::move(finding), at);
  if (is_new || incident != was) changed_.insert(*slot.open);
}

void Engine::Revise(Incident& incident, Finding finding, const StepRow& at) {
  const bool as_severe = finding.severity == incident.severity;
  const bool escalates = finding.severity > incident.severity ||
                         (as_severe && InfoOf(finding.kind).escalates == incident.kind);
  const bool same_story = as_severe && finding.first == incident.latest;
  // A rule that goes by the clock repeats its finding at every tick.
  if (incident.last != PointOf(at) || incident.last_time == 0) incident.last_time = at.time;
  incident.last = PointOf(at);
  if (escalates) {
    incident.raised = incident.last;
    incident.raised_time = at.time;
    incident.kind = finding.kind;
    incident.severity = finding.severity;
    if (FamilyOf(finding.kind) != Family::kNonFinite) incident.origin = finding.origin;
    incident.began = std::move(finding.began);
    // A warning may have come only when the rise was well under way.
    if (finding.first.sequence + Rule::kClearSteps < incident.latest.sequence) {
      incident.latest = finding.first;
      incident.first = {std::max<int64_t>(finding.first.sequence, 0), finding.first.step};
    }
    NameFirstSpike(incident);
  }
  if (!escalates && !same_story) return;
  // Harm that the incident has seen stays until the incident heals. A bad step's harm is only
  // feared, until the ranks report whether its update was applied.
  if (same_story && FamilyOf(finding.kind) == Family::kNonFinite && !finding.harmful) {
    incident.harmful = false;
  }
  incident.before = incident.harmful ? EarlierOf(incident.before, finding.before) : finding.before;
  incident.harmful |= finding.harmful;
  incident.needs_restart = finding.needs_restart;
  incident.baseline = finding.baseline;
  incident.evidence = std::move(finding.evidence);
  incident.advice = std::move(finding.advice);
}

// A spike of the gradient and one of the loss are two sides of the same episode.
Engine::Slot* Engine::EpisodeToJoin(const Slot& slot, const Finding& finding) {
  if (slot.open || !IsUnstable(finding) || finding.severity == Severity::kCritical) return nullptr;
  for (Slot& other : slots_) {
    if (other.open && IsUnstable(incidents_[*other.open])) return &other;
  }
  return nullptr;
}

void Engine::Join(Slot& other, const Finding& finding, const StepRow& at) {
  Incident& incident = incidents_[*other.open];
  incident.last = PointOf(at);
  incident.last_time = at.time;
  incident.before = EarlierOf(incident.before, finding.before);
  other.clear_steps = 0;
  changed_.insert(*other.open);
}

// An episode that two rules see is over only when both say so.
void Engine::HoldOpenWhatIsJoined(Slot& slot, const Answer& answer) {
  if (slot.joined == nullptr) return;
  if (std::holds_alternative<Clear>(answer)) {
    slot.joined = nullptr;
  } else {
    slot.joined->clear_steps = 0;
  }
}

// A spike that comes soon after another reopens the earlier spike's incident.
std::optional<size_t> Engine::ExtendSeries(const Rule& rule, const Finding& finding,
                                           const StepRow& at) {
  constexpr int64_t kSeriesGap = 200;
  if (!IsUnstable(finding) || finding.severity != Severity::kWarning) return std::nullopt;
  const auto goes_on = [&](const Incident& series) {
    return series.healed && series.severity == Severity::kWarning &&
           series.last.sequence + kSeriesGap >= finding.first.sequence;
  };
  const std::span<const Incident> inherited = past_.incidents();
  if (const auto last = std::find_if(inherited.rbegin(), inherited.rend(), IsUnstable);
      last != inherited.rend() && goes_on(*last) && std::ranges::none_of(incidents_, IsUnstable)) {
    Incident& carried = incidents_[Add(CarriedOn(*last, last->last), at)];
    carried.healed = true;
  }
  const auto series = std::find_if(incidents_.rbegin(), incidents_.rend(), IsUnstable);
  if (series == incidents_.rend() || !goes_on(*series)) return std::nullopt;
  // The rule may only be going on with the spike that it had seen last.
  if (finding.first.sequence > series->last.sequence) {
    ++series->spikes;
    series->before = finding.before;
  }
  series->latest = finding.first;
  series->rule = rule.name();
  series->open = true;
  series->healed = false;
  return incidents_.rend() - series - 1;
}

size_t Engine::Begin(const Rule& rule, const Finding& finding, const StepRow& at) {
  const auto alike = [&](const Incident& incident) {
    return incident.severity == finding.severity && incident.rule == rule.name();
  };
  const size_t limit = finding.severity == Severity::kInfo ? kMaxInfoIncidents : kMaxIncidents;
  if (static_cast<size_t>(std::count_if(incidents_.begin(), incidents_.end(), alike)) >= limit) {
    const auto last = std::find_if(incidents_.rbegin(), incidents_.rend(), alike);
    last->open = true;
    last->healed = false;
    return incidents_.rend() - last - 1;
  }
  Incident incident{finding};
  incident.rule = rule.name();
  incident.raised = PointOf(at);
  incident.latest = finding.first;
  incident.first.sequence = std::max<int64_t>(finding.first.sequence, 0);
  if (const auto rerun = reruns_.find(finding.first.sequence);
      rerun != reruns_.end() && FamilyOf(finding.kind) == Family::kNonFinite) {
    incident.rerun = rerun->second;
  }
  return Add(std::move(incident), at);
}

size_t Engine::Add(Incident incident, const StepRow& at) {
  // Nodes that see the same thing give it the same id, so any node's id finds it in the archive.
  incident.id = absl::StrCat(subject_.job, "\n", subject_.attempt, "\n", incident.rule, "\n",
                             incident.first.sequence);
  do {
    incident.id = IncidentId(incident.id);
  } while (std::ranges::count(incidents_, incident.id, &Incident::id) > 0);
  incident.owner = subject_.owner;
  incident.job = subject_.job;
  incident.attempt = subject_.attempt;
  incident.relative = at.relative;
  incident.time = incident.raised_time = at.time;
  incidents_.push_back(std::move(incident));
  return incidents_.size() - 1;
}

void Engine::Close(Slot& slot, bool healed) {
  if (!slot.open) return;
  incidents_[*slot.open].open = false;
  incidents_[*slot.open].healed = healed;
  changed_.insert(*slot.open);
  slot.open.reset();
  slot.clear_steps = 0;
}

}  // namespace gradwatch::daemon
