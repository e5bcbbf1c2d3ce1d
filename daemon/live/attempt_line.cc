// The part of an Attempt that ties it to the attempts before it, and to its checkpoints.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "daemon/live/attempt.h"
#include "daemon/live/inheritance.h"
#include "daemon/live/job.h"
#include "proto/unheard_file.h"

namespace gradwatch::daemon {

std::shared_ptr<Stores> Attempt::OpenStores() {
  auto stores =
      store_.OpenStores([&inspector = inspector_](
                            const Checkpoint& checkpoint) { return inspector.Look(checkpoint); },
                        heritage_.SourcesFor(row_));
  if (stores.ok()) return *stores;
  if (store_.healthy()) {
    Log(absl::StrCat("the earlier attempts of ", row_.job,
                     " are not known: ", stores.status().message()));
  }
  return nullptr;
}

std::optional<ClosedStep> Attempt::NextStep(Seconds now) {
  std::optional<ClosedStep> step =
      held_step_ ? std::exchange(held_step_, {}) : merger_.CloseNext(now);
  if (!step || start_ || !step->finished) return step;
  if (!has_heritage_ && std::isfinite(now)) {
    auto [start, snapshot] = StartAt(*step);
    std::vector<uint32_t> ranks;
    for (const auto& [number, rank] : roster_.ranks()) ranks.push_back(number);
    has_heritage_ = heritage_.Fetch({row_, start, std::move(snapshot), launch_.resume_from, ranks});
    held_until_ = std::min(held_until_, now + kForHeritage);
  }
  if (!has_heritage_ || *has_heritage_) return step;
  if (now >= held_until_ || merger_.is_full()) {
    Log(absl::StrCat("the archive is slow, so ", row_.job,
                     " is watched here without the archive's record of earlier attempts"));
    return step;
  }
  held_step_ = std::move(step);
  return std::nullopt;
}

std::pair<Start, Snapshot> Attempt::StartAt(const ClosedStep& first) const {
  const Snapshot snapshot = first.sequence == 0 ? Snapshot::Of(first) : Snapshot();
  Start start{.first_step = first.step - first.sequence,
              .numbered = !first.relative,
              .names = snapshot.HashOfNames(),
              .digest = snapshot.Digest(),
              .launch = launch_.name};
  for (const RankStep& each : first.ranks) {
    if (start.loaded.empty()) start.loaded = each.record.resumed_from;
  }
  return {start, snapshot};
}

void Attempt::Begin(const ClosedStep& first) {
  auto [start, snapshot] = StartAt(first);
  const std::shared_ptr<Stores> stores = OpenStores();
  if (stores) start.descent = stores->lineage().Trace(row_, start, snapshot, launch_.resume_from);
  if (!start.numbered && start.descent && start.descent->goes_on) {
    start.first_step = start.step_offset = start.descent->at.step + 1;
  }
  start_ = start;
  start_changed_ = true;
  saves_.set_first_digest(start.digest);
  saves_.Add({-1, start.first_step - 1}, snapshot);
  line_.reset();
  Inherit(snapshot, kRelearnSteps);
  for (auto& [rank, checkpoint] : std::exchange(early_checkpoints_, {})) {
    NoteCheckpoint(*rank, std::move(checkpoint));
  }
}

void Attempt::Inherit(const Snapshot& first, int64_t steps) {
  if (!start_ || !start_->descent) return;
  const std::shared_ptr<Stores> stores = OpenStores();
  if (!stores) return;
  engine_->Inherit();
  PassOnBaselines(stores->lineage(), *start_->descent, first, row_.world_size, steps, roster_,
                  *engine_);
}

void Attempt::ReadHeritage() {
  if (line_) return;
  line_.emplace();
  Link& own = *saves_.link();
  if (const auto stores = start_ && start_->descent ? OpenStores() : nullptr) {
    line_ = stores->lineage().LineAfter(*start_->descent);
    own.past = stores->lineage().PastAfter(*start_->descent);
    own.resumed_after = start_->descent->at.sequence;
  }
  line_->links.insert(line_->links.begin(), saves_.link());
}

const Line& Attempt::CurrentLine() {
  ReadHeritage();
  Link& own = *saves_.link();
  own.incidents.assign(incidents().begin(), incidents().end());
  own.last = latest_ ? latest_->sequence : -1;
  own.world_size = row_.world_size;
  own.ended_cleanly = row_.end == End::kClean;
  own.suspect = start_ ? start_->suspect : std::nullopt;
  return *line_;
}

Choice Attempt::Choose(int64_t limit) {
  return ChooseCheckpoint(
      CurrentLine(), [this](const Checkpoint& each) { return inspector_.Look(each); }, limit);
}

Keep Attempt::WhatToKeep() { return daemon::WhatToKeep(CurrentLine(), engine_->Horizon()); }

bool Attempt::ReviewCheckpoints(Seconds now) {
  constexpr Seconds kReviewEvery = 0.25;
  bool due = false;
  for (size_t i = 0; i < incidents().size(); ++i) {
    const Incident& each = incidents()[i];
    const bool shown = each.open || now - changed_at(i).value_or(now) < kIncidentHold;
    due |= each.awaits_checkpoint ||
           (shown && each.may_need_checkpoint() && std::fabs(now - reviewed_at_) >= kReviewEvery);
  }
  if (due) reviewed_at_ = now;
  constexpr Seconds kChooseEvery = 2;
  if (start_ && roster_.ranks().contains(0) &&
      (due || (chosen_at_ <= last_heard_ && now - chosen_at_ >= kChooseEvery))) {
    chosen_at_ = now;
    if (const Choice choice = Choose(INT64_MAX); !choice.pending)
      safe_checkpoint_ = choice.checkpoint;
  }
  return due && engine_->ReviewCheckpoints();
}

void Attempt::NoteCheckpoint(const Rank& rank, Checkpoint checkpoint) {
  if (!start_) {
    if (early_checkpoints_.size() < kMaxCheckpoints)
      early_checkpoints_.emplace_back(&rank, checkpoint);
    return;
  }
  if (checkpoint.moved_from.empty() && checkpoint.sequence == -1) {  // From before the first step.
    if (!start_->descent || !start_->descent->proven || !start_->descent->goes_on) return;
    checkpoint.step = start_->descent->at.step;
  } else if (checkpoint.moved_from.empty()) {
    checkpoint.step += start_->step_offset;
    // An older shim gives only the number.
    if (!checkpoint.sequence) checkpoint.sequence = checkpoint.step - start_->first_step;
  } else if (std::optional<Checkpoint> moved = LatestAt(CurrentLine(), checkpoint.moved_from)) {
    moved->path = checkpoint.path;
    checkpoint = *std::move(moved);
  } else {
    return;
  }
  const std::optional<Point> safe = SafePointOf(incidents(), Doubts::kAside);
  saves_.Add(rank, std::move(checkpoint), safe ? safe->sequence : INT64_MAX);
  row_changed_ = true;
  saved_lately_ = true;
  inspector_.Invalidate();
}

std::string Attempt::unheard_file() const {
  return row_stored_ && store_.healthy() ? UnheardFile(store_.folder(), row_.id) : "";
}

}  // namespace gradwatch::daemon
