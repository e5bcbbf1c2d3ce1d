#include "shim/step/collector.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "proto/codec.h"
#include "shim/send/sender.h"

namespace gradwatch::shim {
namespace {

// How many forks lie between the first process and this one. Cheaper to ask than getpid().
uint64_t Forks() {
  static std::atomic<uint64_t> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

Stage StageOf(Kind kind) {
  const Pass pass = PassOf(kind);
  if (pass == Pass::kForward) return Stage::kForward;
  // An optimizer that steps in the backward pass has its gradients read there.
  return pass == Pass::kAfterVote ? Stage::kBetweenSteps : Stage::kBackward;
}

Hello Completed(Hello hello) {
  hello.pid = getpid();
  hello.owner = OwnerName();
  for (std::string* name : {&hello.job, &hello.attempt, &hello.host, &hello.device}) {
    *name = Shortened(*name);
  }
  return hello;
}

}  // namespace

struct Collector::State {
  State(std::unique_ptr<Backend> device, Options options)
      : rank(options.hello.rank),
        on_host(options.hello.device == "cpu"),
        has_peers(options.hello.world_size > 1),
        backend(std::move(device)),
        schedule(options.schedule),
        planner(*backend, schedule, options.hello.rank, options.threads),
        pending(*backend, options.stops_itself, options.keeps_votes),
        sender([this](Courier& courier) { return pending.Collect(courier); },
               std::move(options.address), Completed(std::move(options.hello))),
        sealer(sender.mailbox(), has_peers) {
    pending.TellVotesTo(sealer);
  }
  State(const State&) = delete;
  ~State() {
    sealer.Close();
    sender.End([] { return Goodbye(); });  // Its thread uses the sealer.
  }

  const uint32_t rank;
  const bool on_host;
  const bool has_peers;
  const std::unique_ptr<Backend> backend;
  Schedule schedule;
  Planner planner;
  PendingSteps pending;
  Sender sender;
  Sealer sealer;

  std::mutex mutex;  // Hooks run on autograd's threads too.
  bool closed = false;
  bool said_shed = false;
  StepCount latest;
  bool has_captured_step = false;
  uint64_t ticket = 0;
  uint64_t mark = 0;  // Of the latest observation in a training pass.
  bool saw_backward = false;
  bool captured_backward = false;
};

Collector::Collector(std::unique_ptr<Backend> backend, Options options)
    : forks_(Forks()), state_(std::make_unique<State>(std::move(backend), std::move(options))) {}

Collector::~Collector() {
  [[maybe_unused]] const State* leaked = inert() ? state_.release() : nullptr;
}

bool Collector::inert() const { return Forks() != forks_; }

absl::StatusOr<uint32_t> Collector::Register(TensorInfo tensor) {
  if (inert()) return 0;
  const std::lock_guard lock(state_->mutex);
  tensor.name = Shortened(tensor.name);
  absl::StatusOr<uint32_t> id = state_->planner.Register(tensor);
  if (id.ok() && *id != kShed) state_->pending.AddTensor(std::move(tensor));
  return id;
}

bool Collector::Sends(Kind kind, bool of_model) const {
  if (inert()) return false;
  const std::lock_guard lock(state_->mutex);
  return state_->schedule.Sends(kind, of_model);
}

Schedule::Read Collector::AtVote(Kind kind) {
  if (inert()) return Schedule::Read::kNo;
  const std::lock_guard lock(state_->mutex);
  if (Is(kind, kAfterBadStep) && state_->pending.TakeBadStep()) state_->schedule.NoteBadStep();
  return state_->schedule.AtVote(kind);
}

absl::Status Collector::Observe(std::span<const Item> items, Stream stream) {
  if (inert() || items.empty()) return absl::OkStatus();
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (state.closed) return absl::OkStatus();
  Planner& planner = state.planner;
  const bool capturing = state.backend->Capturing(stream);
  const bool aside = planner.IsAside(items.front().tensor, items.front().tag);
  // An aside is not worth taking a vote back for. Of asides, only scalars are read at every replay.
  if (aside && (planner.voted() || (capturing && !planner.IsScalar(items.front().tensor)))) {
    return absl::OkStatus();
  }
  GW_RETURN_IF_ERROR(planner.AddTransient(items, capturing, stream));
  if (planner.tasks().empty()) {
    state.pending.CountEvaluation();  // The device will report no progress.
    return planner.AddHistograms(stream);
  }
  if (!aside) {
    const Stage stage = StageOf(planner.last_kind());
    state.saw_backward |= stage == Stage::kBackward;
    state.captured_backward |= capturing && stage == Stage::kBackward;
    state.mark = Mark::Pack(stage, state.saw_backward, planner.observations(capturing));
  }
  Backend& backend = *state.backend;
  GW_RETURN_IF_ERROR(planner.samples().count == 0
                         ? backend.Observe(planner.tasks(), state.mark, stream)
                         : backend.ObserveBySample(planner.tasks().front(), planner.samples(),
                                                   state.mark, stream));
  return planner.AddHistograms(stream);
}

absl::Status Collector::ObserveUpdates(std::span<const UpdateItem> items, Stream stream) {
  if (inert()) return absl::OkStatus();
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (state.closed || !state.schedule.Sends(Kind::kUpdate) || state.backend->Capturing(stream)) {
    return absl::OkStatus();
  }
  return state.planner.AddUpdates(items, stream);
}

void Collector::CountLost(uint32_t observations) {
  if (inert()) return;
  const std::lock_guard lock(state_->mutex);
  state_->planner.CountLost(observations);
}

void Collector::Expect(std::span<const uint32_t> tensors) {
  if (inert()) return;
  const std::lock_guard lock(state_->mutex);
  state_->planner.Expect(tensors);
}

void Collector::CountEvaluation() { state_->pending.CountEvaluation(); }

void Collector::SetPaused(bool paused) {
  if (!inert()) state_->pending.SetPaused(paused);
}

void Collector::SetAbandoned(uint32_t passes, const std::string& origin) {
  if (!inert()) state_->pending.SetAbandoned(passes, Shortened(origin));
}

void Collector::NoteUnwatched(const std::string& reason) {
  if (!inert()) state_->pending.NoteUnwatched(Shortened(reason));
}

void Collector::NoteUnseen(const std::string& signal) {
  if (!inert()) state_->pending.NoteUnseen(Shortened(signal));
}

StepCount Collector::Latest() {
  if (inert()) return {};
  std::unique_lock lock(state_->mutex);
  if (!state_->has_captured_step || state_->closed) return state_->latest;
  lock.unlock();
  return state_->pending.AwaitFrames();
}

std::vector<PendingSteps::Counted> Collector::TakeVotes() {
  return inert() ? std::vector<PendingSteps::Counted>() : state_->pending.TakeVotes();
}

bool Collector::DeclareCheckpoint(const std::string& path, StepRecord reading, bool held) {
  const StepCount latest = Latest();
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.closed) return false;
  Checkpoint checkpoint{path, latest.number, static_cast<int64_t>(latest.steps) - 1};
  const Planner& planner = state.planner;
  std::erase_if(reading.weights, [&](const Observation& each) {
    return each.tensor >= planner.catalog_size() ||
           (planner.IsFrozen(each.tensor) && LooksPacked(each));
  });
  checkpoint.nonfinite = std::ranges::any_of(reading.weights, [&](const Observation& each) {
    return planner.KindOf(each.tensor) == Kind::kParam && each.summary.nonfinite() > 0;
  });
  reading.state_read = state.schedule.Reads(Kind::kOptimizerState);
  const size_t tensors = planner.catalog_size();
  lock.unlock();

  const bool seals = state.rank < Sealer::kSealingRanks && !checkpoint.is_url();
  if (seals) checkpoint.state = Checkpoint::State::kWriting;
  Checkpoint with_reading = checkpoint;
  if (!reading.weights.empty()) with_reading.reading = EncodeStep(reading);
  state.sender.mailbox().Post(std::move(with_reading), tensors);
  if (seals) state.sealer.Add(std::move(checkpoint), held);
  return true;
}

void Collector::ReleaseCheckpoint(const std::string& path) {
  if (!inert()) state_->sealer.Release(path);
}

Mailbox* Collector::mailbox() { return inert() ? nullptr : &state_->sender.mailbox(); }

size_t Collector::Rows() const {
  if (inert()) return 0;
  const std::lock_guard lock(state_->mutex);
  return state_->planner.rows_of_passes();
}

bool Collector::HasVoted() const {
  if (inert()) return false;
  const std::lock_guard lock(state_->mutex);
  return state_->planner.voted();
}

void Collector::Discard(Pass pass, size_t first, size_t end) {
  if (inert()) return;
  const std::lock_guard lock(state_->mutex);
  state_->planner.Discard(pass, first, end);
}

absl::Status Collector::Vote(std::span<const Item> items, double* ballot, Stream stream) {
  if (inert()) return absl::FailedPreconditionError("this process is a fork of the one watched");
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (state.closed) return absl::FailedPreconditionError("the watch is closed");
  Planner& planner = state.planner;
  const uint64_t mark = Mark::Pack(Stage::kVote, state.saw_backward || state.captured_backward,
                                   planner.observations(false));
  GW_RETURN_IF_ERROR(planner.AddVoted(items, state.backend->Capturing(stream), stream));
  GW_RETURN_IF_ERROR(state.backend->Vote(planner.tasks(), planner.rows(), ballot, mark, stream));
  return planner.AddHistograms(stream);
}

absl::StatusOr<std::vector<std::pair<uint32_t, Summary>>> Collector::ReadGradients(Stream stream) {
  if (inert()) return absl::FailedPreconditionError("this process is a fork of the one watched");
  const std::lock_guard lock(state_->mutex);
  return state_->planner.ReadGradients(stream);
}

absl::Status Collector::Finish(const StepFacts& facts, std::span<const Item> if_nonfinite,
                               const double* tally, Scale loss_scale, Stream stream) {
  if (inert()) return absl::OkStatus();
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (state.closed) return absl::OkStatus();
  GW_RETURN_IF_ERROR(state.planner.AddConditional(if_nonfinite, stream));
  if (!state.planner.tasks().empty()) {
    GW_RETURN_IF_ERROR(state.backend->ObserveIfNonFinite(state.planner.tasks(), tally, stream));
  }
  Plan plan = state.planner.Take();
  plan.facts = facts;
  plan.facts.state_read = state.schedule.Sends(Kind::kOptimizerState);
  if (state.on_host) plan.voted_at = WallTime();
  if (state.planner.shed() != nullptr && !std::exchange(state.said_shed, true)) {
    NoteUnwatched(state.planner.shed());
    Log(absl::StrCat("rank ", state.rank, ": ", state.planner.shed()));
  }
  state.has_captured_step |= plan.captured;
  state.latest = {state.schedule.step() + 1, facts.step.value_or(state.schedule.step())};
  state.schedule.EndStep();
  return Publish(std::move(plan), tally, loss_scale, stream);
}

absl::Status Collector::Publish(Plan plan, const double* tally, Scale loss_scale, Stream stream) {
  State& state = *state_;
  const size_t rows = plan.rows.size();
  state.pending.AddPlan(state.ticket, std::move(plan));
  state.saw_backward = false;
  state.mark = 0;
  return state.backend->Publish(state.ticket++, rows, tally, loss_scale, stream);
}

void Collector::Close(Ending ending, std::span<const Item> items, double* scratch, Stream stream) {
  if (inert()) return;
  State& state = *state_;
  Goodbye goodbye{.error = ending.error, .interrupted = ending.interrupted};
  {
    const std::lock_guard lock(state.mutex);
    if (std::exchange(state.closed, true)) return;
    if (!ending.crash.empty()) {
      goodbye.crash = {Shortened(ending.crash), WallTime(), state.schedule.step(), ending.secondary,
                       ending.first_to_crash};
    }
    Planner& planner = state.planner;
    if (planner.rows_of_passes() + items.size() + ending.scalars.size() > 0 && scratch != nullptr &&
        ending.error.empty() && !state.backend->Capturing(stream) &&
        planner.AddVoted(items, false, stream).ok() &&
        state.backend->Vote(planner.tasks(), planner.rows(), scratch, 0, stream).ok()) {
      Plan plan = planner.Take();
      plan.finished = false;
      plan.abandoned = ending.drops_batch && (!state.saw_backward || ending.cleared_gradients);
      plan.absent.clear();
      plan.facts.rates = ending.rates;
      plan.facts.scalars = std::move(ending.scalars);
      plan.facts.state_read = state.schedule.Reads(Kind::kOptimizerState);
      plan.facts.previous = std::exchange(ending.last, Outcome::kUnknown);
      Publish(std::move(plan), scratch, {}, stream).IgnoreError();
    }
  }
  state.sealer.Close();
  state.sender.End([&] {
    goodbye.last_applied = state.pending.ResolveLast(ending.last);
    return goodbye;
  });
}

}  // namespace gradwatch::shim
