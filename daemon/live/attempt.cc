#include "daemon/live/attempt.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "daemon/live/inheritance.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// How far back the gauges look after a restart, until a rank is back.
constexpr uint64_t kGaugeSteps = 1000;

// Of all ranks' catalogs together.
constexpr size_t kMaxPieces = size_t{1} << 20;

void NoteProgress(Rank& rank, Seconds now) {
  rank.last_progress = now;
  rank.moved_since_reset = true;
}

// When something happened, from its time since 1970. The clock may since have been set back.
Seconds When(double time, double wall_time, Seconds now) {
  return now - std::fabs(wall_time - time);
}

}  // namespace

Attempt::Attempt(AttemptRow row, const Context& context, const Settings& settings, Seconds now)
    : row_(std::move(row)),
      store_(context.store),
      inspector_(context.inspector),
      launch_(context.launch),
      heritage_(context.heritage),
      settings_(settings),
      began_here_(row_.id == 0),
      resting_(!began_here_),
      roster_(row_.world_size),
      merger_(roster_, row_.local_ranks, row_.next_sequence),
      last_heard_(now),
      row_stored_(!began_here_) {
  if (row_stored_) {
    Restore(now);
  } else {
    RenewEngine({});
  }
}

void Attempt::RenewEngine(std::vector<Incident> incidents) {
  const auto past = [this] {
    ReadHeritage();
    return saves_.link()->past;
  };
  const auto choose = [this](int64_t limit) { return Choose(limit); };
  engine_ = std::make_unique<Engine>(
      MakeEngine({row_.job, row_.name, row_.owner, past, choose}, settings_));
  engine_->Restore(std::move(incidents));
}

void Attempt::Restore(Seconds now) {
  Reader& reader = store_.reader();
  reader.LoadRanks(row_.id, roster_, Reader::Catalogs::kWithout);
  ResetClocks(now);
  const double wall_time = WallTime();
  const uint64_t from = row_.next_sequence - std::min(row_.next_sequence, kGaugeSteps);
  for (const StepRow& row : reader.Steps(row_.id, from, kGaugeSteps)) {
    gauges_.Show(row, When(row.time, wall_time, now));
    latest_ = row;
  }
  start_ = store_.StartOf(row_.id);
  // An older release began this attempt, and stored no start.
  if (!start_ && latest_) start_ = {latest_->step - latest_->sequence, !latest_->relative};
  if (start_) {
    saves_.Restore(reader.SavesOf(row_.id).checkpoints, start_->first_step);
    saves_.set_first_digest(start_->digest);
  }
  RenewEngine(reader.Incidents(row_));
  // Incidents that the last daemon may have been killed before showing stay visible for a while.
  for (size_t i = 0; i < incidents().size(); ++i) {
    changed_at_[i] = When(incidents()[i].time, wall_time, now);
  }
  if (latest_) engine_->Relearn(ClosedStep{*latest_});
  LogReadError();
}

void Attempt::Wake(Seconds now) {
  const Seconds start = Now();
  resting_ = brief_ = false;
  Reader& reader = store_.reader();
  reader.LoadRanks(row_.id, roster_);
  RenewEngine({incidents().begin(), incidents().end()});

  const double wall_time = WallTime();
  const uint64_t next = row_.next_sequence;
  Inherit(reader.Snapshots(row_.id, -1)[false],
          std::max<int64_t>(kRelearnSteps - static_cast<int64_t>(next), 0));
  Gauges gauges;
  std::optional<int64_t> relearned;
  for (uint64_t from = next - std::min<uint64_t>(next, kRelearnSteps); from < next;) {
    const std::vector<StepRow> rows = reader.Steps(row_.id, from, kStepsInAnswer);
    for (const StepRow& row : rows) {
      Relearn(row);
      gauges.Show(row, When(row.time, wall_time, now));
      relearned = row.sequence;
    }
    from = rows.empty() ? next : rows.back().sequence + 1;
  }
  if (latest_ && relearned != latest_->sequence) {
    engine_->Relearn(ClosedStep{*latest_});  // The store has lost that step.
  } else {
    gauges.scalars = std::move(gauges_.scalars);
    gauges_ = gauges;
  }
  // The other ranks could not report meanwhile.
  const Seconds awake = now + (Now() - start);
  for (const uint64_t sequence : reader.RecordedSequences(row_.id, next)) {
    for (auto& [rank, record] : reader.Records(row_.id, sequence, roster_)) {
      merger_.Add(*rank, std::move(record), awake);
    }
  }
  LogReadError();
}

void Attempt::LogReadError() {
  if (const absl::Status status = store_.reader().TakeStatus(); !status.ok()) {
    Log(absl::StrCat("the history of ", row_.job, " could not all be read: ", status.message()));
  }
}

void Attempt::Relearn(const StepRow& row) {
  std::vector<RankStep> records;
  if (row.sequence + kRingSteps >= row_.next_sequence) {
    records = store_.reader().Records(row_.id, row.sequence, roster_);
  }
  ClosedStep step = records.empty() ? ClosedStep{row} : MergeRanks(roster_, std::move(records));
  static_cast<StepRow&>(step) = row;
  engine_->Relearn(step);
  gauges_.ShowScalars(step);
  KeepIfFinite(std::move(step));
}

bool Attempt::HasOpenStep() const {
  return std::ranges::any_of(roster_.ranks(), [&](const auto& entry) {
    return entry.second.next_sequence > merger_.next_sequence();
  });
}

bool Attempt::CanRest(Seconds now) const {
  if (resting_ || HasOpenStep() || awaits_heritage()) return false;
  // A lost rank may come back, and a failing store could not give its baselines back.
  return row_.ended() ||
         (store_.healthy() && std::ranges::all_of(roster_.ranks(), [&](auto& entry) {
            return entry.second.goodbye || entry.second.Lost(now);
          }));
}

void Attempt::Rest() {
  resting_ = true;
  detail_ = detail();
  last_finite_step_.reset();
  RenewEngine({incidents().begin(), incidents().end()});
  if (latest_) engine_->Relearn(ClosedStep{*latest_});
  if (std::ranges::none_of(incidents(), &Incident::may_need_checkpoint)) line_.reset();

  changed_catalogs_.clear();
  Roster bare(row_.world_size);
  bare.set_launch(roster_.launch());
  bare.ranks() = std::move(roster_.ranks());  // They keep their addresses.
  for (auto& [number, rank] : bare.ranks()) {
    rank.catalog = std::vector<TensorInfo>();
    rank.places = std::vector<Rank::Place>();
  }
  roster_ = std::move(bare);
}

std::optional<Detail> Attempt::detail() const {
  return last_finite_step_ ? Detail::Of(*last_finite_step_) : detail_;
}

void Attempt::Excuse(Seconds delay, Seconds now) {
  for (auto& [number, rank] : roster_.ranks()) {
    if (rank.stream != 0 || rank.last_heard > now) continue;
    rank.last_heard = std::min(rank.last_heard + delay, now);
  }
}

void Attempt::Supersede() {
  engine_->CloseAll();
  if (row_.ended()) return;
  row_.end = End::kCutShort;
  row_changed_ = true;
}

void Attempt::ResetClocks(Seconds now) {
  for (auto& [number, rank] : roster_.ranks()) {
    rank.last_heard = rank.last_progress = now;
    rank.heard_since_reset = rank.moved_since_reset = false;
  }
}

absl::Status Attempt::Join(const Hello& hello, uint64_t stream, Seconds now) {
  if (hello.world_size != row_.world_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("the attempt has ", row_.world_size, " ranks, not ", hello.world_size));
  }
  if (!roster_.ranks().contains(hello.rank) && roster_.ranks().size() == kMaxLocalRanks) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a daemon takes at most ", kMaxLocalRanks, " ranks of a job"));
  }
  if (resting_) Wake(now);
  was_joined_ = true;
  Rank& rank = roster_.Join(hello.rank);
  rank.host = hello.host;
  rank.device = hello.device;
  rank.pid = hello.pid;
  rank.last_heard = rank.last_progress = last_heard_ = now;
  rank.stream = stream;
  rank.heard_since_reset = true;
  rank.moved_since_reset = false;
  if (!rank.goodbye) row_.end = End::kNotYet;
  changed_ranks_.insert(&rank);
  row_changed_ = true;
  store_.Put(row_);  // Records need its id.
  return absl::OkStatus();
}

void Attempt::Leave(uint32_t number, Seconds now) {
  Rank& rank = roster_.ranks().at(number);
  rank.stream = 0;
  rank.last_heard = now;
  held_until_ = std::min(held_until_, now + kForHeritageInTrouble);
  ExcuseIfStopped(rank);
}

// A rank that was ended on purpose is not lost.
void Attempt::ExcuseIfStopped(Rank& rank) {
  if (!roster_.launch().told_to_stop || rank.goodbye || rank.stream != 0) return;
  rank.goodbye = Goodbye{.interrupted = true};
  changed_ranks_.insert(&rank);
  row_changed_ = true;
}

absl::Status Attempt::AddTensors(uint32_t number, size_t first,
                                 std::span<const TensorInfo> tensors) {
  Rank& rank = roster_.ranks().at(number);
  if (first + tensors.size() > kMaxTensors) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a rank can have at most ", kMaxTensors, " tensors"));
  }
  for (const TensorInfo& tensor : tensors) {
    if (first < rank.catalog.size()) {
      if (tensor != rank.catalog[first]) {
        return absl::InvalidArgumentError(
            absl::StrCat("tensor ", first, " is not what this rank said it was before"));
      }
    } else if (roster_.pieces() >= kMaxPieces) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a job can have at most ", kMaxPieces, " tensors on a node"));
    } else {
      roster_.AddTensor(rank, tensor);
      changed_catalogs_.insert(&rank);
    }
    ++first;
  }
  return absl::OkStatus();
}

void Attempt::Receive(uint32_t number, const Batch& batch, std::vector<StepRecord> steps,
                      Seconds now) {
  Rank& rank = roster_.ranks().at(number);
  rank.last_heard = last_heard_ = now;
  rank.heard_since_reset = true;
  if (batch.heartbeat) {
    const std::optional<Heartbeat> before = std::exchange(rank.heartbeat, batch.heartbeat);
    if (before && before != batch.heartbeat) NoteProgress(rank, now);
    for (const std::string& signal : batch.heartbeat->unseen) NoteUnseen(signal);
  }
  for (const Checkpoint& checkpoint : batch.checkpoints) NoteCheckpoint(rank, checkpoint);
  for (const Rerun& rerun : batch.reruns) engine_->NoteRerun(rerun);
  row_changed_ |= std::fabs(WallTime() - row_.updated) > AttemptRow::kRenewedEvery;
  if (steps.empty() && !batch.goodbye && batch.dropped <= rank.dropped) return;
  rank.dropped = std::max(rank.dropped, std::min<uint64_t>(batch.dropped, uint64_t{1} << 53));
  changed_ranks_.insert(&rank);
  if (row_.id == 0) store_.Put(row_);

  for (size_t i = 0; i < steps.size(); ++i) {
    const uint64_t sequence = steps[i].sequence;
    if (sequence < rank.next_sequence) continue;
    rank.next_sequence = sequence + 1;
    NoteProgress(rank, now);
    store_.PutRecord(row_.id, sequence, rank.number, batch.steps[i]);
    if (const std::optional<Vote>& vote = steps[i].vote) {
      latest_vote_ = *vote;
      if (vote->nonfinite()) held_until_ = std::min(held_until_, now + kForHeritageInTrouble);
    }
    store_.Put(row_.id, sequence, rank.number, StepHash::Of(rank, steps[i]));
    store_.PutUserValues(row_.id, rank.number, steps[i]);
    bytes_per_record_ = batch.steps[i].size();
    if (sequence >= merger_.next_sequence()) {
      merger_.Add(rank, std::move(steps[i]), now);
    } else {
      engine_->AmendOrigin(sequence, Origin::Of(steps[i], rank.number, rank.host));
      thinned_to_ = std::min(thinned_to_, sequence);
      row_changed_ = true;
    }
  }
  // A rank's process may fail after the rank has said goodbye.
  if (batch.goodbye && (!rank.goodbye || (rank.goodbye->clean() && !batch.goodbye->clean()))) {
    if (rank.goodbye && row_.end == End::kClean) row_.end = End::kNotYet;
    rank.goodbye = batch.goodbye;
    row_changed_ = true;
    if (row_.last_applied != Applied::kYes && batch.goodbye->last_applied != Applied::kUnknown) {
      row_.last_applied = batch.goodbye->last_applied;
    }
    if (!batch.goodbye->error.empty()) {
      Log(absl::StrCat("rank ", rank.number, " of ", row_.job,
                       " is still training, but has stopped reporting: ", batch.goodbye->error));
    }
  }
}

void Attempt::Advance(Seconds now) {
  // The last daemon left a step open, and no rank has come back to complete it.
  if (resting_ && HasOpenStep()) {
    if (now < last_heard_ + Merger::kDeadline) return;
    Wake(last_heard_);
    now = std::numeric_limits<Seconds>::infinity();
  }
  while (std::optional<ClosedStep> step = NextStep(now)) {
    NoteClosed(*step);
    engine_->OnStep(*step);
    HearRules(/*ended=*/false);
    gauges_.ShowScalars(*step);
    if (const std::optional<int64_t> suspect = engine_->Suspect();
        start_ && start_->suspect != suspect) {
      start_->suspect = suspect;
      start_changed_ = true;
    }
    row_.next_sequence = merger_.next_sequence();
    row_changed_ = true;
    if (!step->finished) {
      // What the goodbye would have said came with the unfinished step.
      if (step->previous_applied != Applied::kUnknown) row_.last_applied = step->previous_applied;
      continue;
    }
    ++row_.steps;
    row_.overflow_steps += step->overflow() ? 1 : 0;
    partial_steps_ += step->partial ? 1 : 0;
    store_.Put(row_.id, *step);
    latest_ = *step;
    gauges_.Show(*step, std::isfinite(now) ? now : last_heard_);
    KeepIfFinite(*std::move(step));
  }
  EndIfAllLeft();
}

void Attempt::HearRules(bool ended) {
  for (const std::string& notice : engine_->TakeNotices(ended)) {
    Log(absl::StrCat(row_.job, ": ", notice));
  }
  for (const std::string_view signal : engine_->unseen()) NoteUnseen(signal);
}

// Runs before the rules see the step.
void Attempt::NoteClosed(ClosedStep& step) {
  if (!start_ && step.finished) {
    Begin(step);
    // The attempt may go on from steps of the earlier attempt that were never heard.
    step.after_gap = CurrentLine().links.size() > 1 &&
                     saves_.link()->resumed_after > CurrentLine().links[1]->last;
  }
  if (!start_) return;
  step.after_gap |= step.finished && std::cmp_greater(step.sequence, row_.next_sequence);
  if (step.relative && start_->step_offset != 0) {
    step.step += start_->step_offset;
    step.relative = false;
  }
  const auto after_save = [](const RankStep& each) { return each.record.after_save; };
  if (latest_ && latest_->sequence + 1 == step.sequence &&
      (!step.finished || std::ranges::any_of(step.ranks, after_save))) {
    saves_.Add(PointOf(*latest_), Snapshot::Of(step));
    std::optional<int64_t>& elsewhere = saves_.link()->saved_elsewhere;
    if (step.finished && !elsewhere && !roster_.ranks().contains(0)) elsewhere = latest_->sequence;
  }
}

void Attempt::KeepIfFinite(ClosedStep step) {
  if (!step.bad_gradient && !step.partial && !step.ranks.empty())
    last_finite_step_ = std::move(step);
}

void Attempt::EndIfAllLeft() {
  const auto& ranks = roster_.ranks();
  const bool all_left = std::all_of(ranks.begin(), ranks.end(), [&](const auto& entry) {
    return entry.second.goodbye && entry.second.next_sequence <= merger_.next_sequence();
  });
  if (row_.ended() || ranks.empty() || !all_left || awaits_heritage()) return;
  const bool clean =
      std::ranges::all_of(ranks, [](const auto& entry) { return entry.second.goodbye->clean(); });
  row_.end = clean ? End::kClean : End::kCutShort;
  row_changed_ = true;
  CheckTime(last_heard_);
  engine_->OnEnd(row_.last_applied);
  HearRules(/*ended=*/true);
  saved_lately_ = true;  // Every rank has now left its last save.
}

void Attempt::NoteLaunch(Launch launch, Seconds now) {
  const bool failed = !launch.failure.empty();
  roster_.set_launch(std::move(launch));
  for (auto& [number, rank] : roster_.ranks()) {
    if (!rank.Lost(now)) ExcuseIfStopped(rank);  // A scheduler may signal the ranks first.
  }
  if (!failed || !row_.ended()) return;
  row_.end = End::kCutShort;
  row_changed_ = true;
  CheckTime(last_heard_);
}

std::optional<Seconds> Attempt::changed_at(size_t incident) const {
  const auto at = changed_at_.find(incident);
  return at == changed_at_.end() ? std::nullopt : std::optional(at->second);
}

bool Attempt::connected() const {
  return std::any_of(roster_.ranks().begin(), roster_.ranks().end(),
                     [](const auto& entry) { return entry.second.stream != 0; });
}

}  // namespace gradwatch::daemon
