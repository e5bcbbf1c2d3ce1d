// The part of an Attempt that ties it to the attempts before it, and to its checkpoints.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "daemon/live/attempt.h"
#include "daemon/live/inheritance.h"
#include "daemon/live/job.h"
#include "proto/unheard_file.h"

namespace gradwatch::daemon {

std::shared_ptr<Archive> Attempt::OpenArchive() {
  auto archive = store_.OpenArchive([&inspector = inspector_](const Checkpoint& checkpoint) {
    return inspector.Look(checkpoint);
  });
  if (archive.ok()) return *archive;
  if (store_.healthy()) {
    Log(absl::StrCat("the earlier attempts of ", row_.job,
                     " are not known: ", archive.status().message()));
  }
  return nullptr;
}

void Attempt::Begin(const ClosedStep& first) {
  const Snapshot snapshot = first.sequence == 0 ? Snapshot::Of(first) : Snapshot();
  Start start{.first_step = first.step - first.sequence,
              .numbered = !first.relative,
              .names = snapshot.HashOfNames(),
              .digest = snapshot.Digest(),
              .launch = launch_.name};
  for (const RankStep& each : first.ranks) {
    if (start.loaded.empty()) start.loaded = each.record.resumed_from;
  }
  const std::shared_ptr<Archive> archive = OpenArchive();
  if (archive) start.descent = archive->lineage().Trace(row_, start, snapshot, launch_.resume_from);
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
  const std::shared_ptr<Archive> archive = OpenArchive();
  if (!archive) return;
  engine_->Inherit();
  PassOnBaselines(archive->lineage(), *start_->descent, first, row_.world_size, steps, roster_,
                  *engine_);
}

void Attempt::ReadHeritage() {
  if (line_) return;
  line_.emplace();
  Link& own = *saves_.link();
  if (const auto archive = start_ && start_->descent ? OpenArchive() : nullptr) {
    line_ = archive->lineage().LineAfter(*start_->descent);
    own.past = archive->lineage().PastAfter(*start_->descent);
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
  return due && engine_->ReviewCheckpoints();
}

void Attempt::NoteCheckpoint(const Rank& rank, Checkpoint checkpoint) {
  if (!start_) {
    if (early_checkpoints_.size() < kMaxCheckpoints)
      early_checkpoints_.emplace_back(&rank, checkpoint);
    return;
  }
  if (checkpoint.moved_from.empty()) {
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
