#include "gradwatch/watch.h"

#include <array>
#include <cmath>
#include <exception>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/cuda.h"
#include "shim/api/arguments.h"
#include "shim/api/channel.h"
#include "shim/api/introduction.h"
#include "shim/send/identity.h"
#include "shim/step/rank.h"
#include "shim/step/recorder.h"

namespace gradwatch {
namespace {

using shim::Collector;
using shim::Outcome;
using shim::ReadingOf;
using shim::Schedule;

// Runs `action`, and lets no exception out.
template <class Action>
Status Guarded(Action action) noexcept {
  try {
    const absl::Status status = action();
    if (status.ok()) return {};
    return {absl::IsInvalidArgument(status) ? Status::Code::kInvalidArgument
            : absl::IsInternal(status)      ? Status::Code::kInternal
                                            : Status::Code::kUnavailable,
            std::string(status.message())};
  } catch (...) {
    return {Status::Code::kInternal, "an exception"};  // Short enough to need no memory.
  }
}

class CallbackChannel final : public shim::Channel {
 public:
  explicit CallbackChannel(AllReduce all_reduce) : all_reduce_(std::move(all_reduce)) {}

  absl::Status Sum(double* values, size_t count, Stream stream) override {
    try {
      if (!all_reduce_ || all_reduce_(values, count, stream)) return absl::OkStatus();
      return absl::UnavailableError("all_reduce failed");
    } catch (const std::exception& error) {
      return absl::UnavailableError(absl::StrCat("all_reduce threw: ", error.what()));
    }
  }

 private:
  AllReduce all_reduce_;
};

absl::StatusOr<std::unique_ptr<DeviceArray>> MakeArray(int device, std::span<const double> values) {
  if (device < 0) return cpu::MakeArray(values);
  return cuda::MakeArray(device, values);
}

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const WatchOptions& options) {
  if (options.cuda_device < 0) return cpu::MakeBackend(options.threads);
  GW_RETURN_IF_ERROR(cuda::SelfCheck(options.cuda_device));
  return cuda::MakeBackend(options.cuda_device);
}

}  // namespace

class Watch::Impl {
 public:
  explicit Impl(StopOn stop_on)
      : stops_(stop_on != StopOn::kNever),
        rank_(!stops_                       ? shim::StopOn::kNever
              : stop_on == StopOn::kWarning ? shim::StopOn::kWarning
                                            : shim::StopOn::kCritical) {}

  absl::Status Open(const WatchOptions& options) {
    GW_RETURN_IF_ERROR(shim::CheckOptions(options));
    Schedule schedule;
    GW_RETURN_IF_ERROR(Take(shim::ScheduleOf(options), schedule));
    const auto address =
        Address::OfDaemon(options.address.empty() ? std::nullopt : std::optional(options.address));
    if (!address.ok()) return address.status();
    stream_ = options.stream;
    if (!options.resumed_from.empty()) {
      std::string path;
      GW_RETURN_IF_ERROR(Take(shim::PathOf(options.resumed_from), path));
      rank_.SetResumedFrom(std::move(path));
    }
    if (options.nccl_comm == nullptr) {
      channel_ = std::make_unique<CallbackChannel>(options.all_reduce);
    } else {
      GW_RETURN_IF_ERROR(Take(shim::MakeNcclChannel(options.nccl_comm, options.rank), channel_));
    }
    GW_RETURN_IF_ERROR(Introduce(options, *address));

    std::array<double, 2 * kVoteSize> initial{};
    initial[kAbstention + kVoters] = initial[kAbstention + kUnmeasured] = 1;
    GW_RETURN_IF_ERROR(Take(MakeArray(options.cuda_device, initial), votes_));

    std::unique_ptr<Backend> backend;
    if (const absl::Status status = Take(MakeBackend(options), backend); !status.ok()) {
      Log(absl::StrCat(
          "rank ", options.rank, ": ", status.message(),
          ". Nothing is observed on this rank, so the job's gradient norm will be NaN."));
      return absl::OkStatus();
    }
    const bool disabled = shim::Disabled();
    if (disabled) schedule.KeepToTheVote();
    shim::Rank::Summarize summarize;
    if (options.cuda_device >= 0) summarize = std::bind_front(cuda::Summarize, options.cuda_device);
    rank_.Open(
        std::move(backend),
        {disabled ? std::nullopt : std::optional(*address), hello_, schedule, options.threads},
        std::move(summarize));
    collector_ = rank_.collector();
    return Take(collector_->Register({"loss", Kind::kLoss, hello_.rank}), loss_id_);
  }

  absl::Status Register(const std::string& name, TensorKind kind, TensorId& id,
                        std::optional<Copies> given) {
    const Copies copies = given.value_or(Copies{static_cast<int>(hello_.rank), 1, false});
    if (copies.count < 1 || copies.lowest_rank < 0 || uint32_t(copies.lowest_rank) > hello_.rank ||
        uint32_t(copies.count) > hello_.world_size - copies.lowest_rank) {
      return absl::InvalidArgumentError(absl::StrCat("the copies of ", name, " are not possible"));
    }
    TensorInfo info{name,
                    Kind::kUnknown,
                    uint32_t(copies.lowest_rank),
                    uint32_t(copies.count),
                    copies.data_parallel,
                    copies.scattered};
    GW_RETURN_IF_ERROR(Take(shim::KindOf(kind), info.kind));
    const std::lock_guard lock(mutex_);
    uint32_t number = kinds_.size();
    if (collector_) GW_RETURN_IF_ERROR(Take(collector_->Register(info), number));
    if (number == shim::kShed) {
      return absl::ResourceExhaustedError(absl::StrCat("this rank has no room left for ", name));
    }
    kinds_.push_back(info.kind);
    if (info.kind == Kind::kGrad) gradients_.push_back(number);
    id = TensorId{number};
    return absl::OkStatus();
  }

  absl::Status Observe(TensorId id, const Tensor& tensor, Stream stream, LossScale scale) {
    if (PassOf(KindOf(id)) == Pass::kAtVote) {
      return absl::InvalidArgumentError(
          "Observe takes an id from Register, and no reduced gradient, parameter or optimizer "
          "state: give those to EndStep");
    }
    Collector::Item item{static_cast<uint32_t>(id)};
    GW_RETURN_IF_ERROR(Take(ReadingOf(tensor, {scale.device, scale.host}), item.reading));
    if (!tensor.sizes.empty() && std::in_range<uint32_t>(tensor.sizes[0])) {
      item.leading = tensor.sizes[0];
    }
    return collector_ ? collector_->Observe({&item, 1}, stream) : absl::OkStatus();
  }

  void CountEvaluation() {
    if (collector_) collector_->CountEvaluation();
  }

  absl::Status EndStep(const StepInput& input) {
    if (closed_) return absl::InvalidArgumentError("the watch is closed");
    last_stream_ = input.stream;
    skips_overflow_ = input.skips_overflow;
    learning_rate_ = input.learning_rate;
    const Scale scale =
        input.loss_scale ? Scale{input.loss_scale->device, input.loss_scale->host} : Scale{};
    absl::Status status;
    try {
      status = Sort(input, scale);
      if (status.ok() && collector_) status = collector_->Vote(now_, tally(), input.stream);
    } catch (const std::exception& error) {
      status = absl::InternalError(error.what());
    }
    if (!status.ok() || !collector_) status.Update(Abstain());
    for (const VoteEntry entry : rank_.Requests()) {
      status.Update(votes_->Copy(entry, kAbstention + kVoters, 1, input.stream));
    }
    if (vote_failure_.ok()) vote_failure_ = channel_->Sum(tally(), kVoteSize, input.stream);
    if (!vote_failure_.ok()) status.Update(Abstain());
    if (collector_) {
      shim::StepFacts facts{input.step, input.learning_rate, input.loss_scale.has_value(),
                            input.skips_overflow, std::exchange(outcome_, Outcome::kUnknown)};
      if (!status.ok()) if_bad_.clear();
      if (rank_.WantsRates()) facts.rates = Rates();
      status.Update(rank_.Finish(std::move(facts), if_bad_, tally(), scale, input.stream));
    }
    return vote_failure_.ok() ? status : vote_failure_;
  }

  absl::Status Result(StepResult& result) {
    // The stream may never finish a vote that has failed.
    GW_RETURN_IF_ERROR(vote_failure_);
    std::vector<double> values;
    GW_RETURN_IF_ERROR(Take(votes_->Read(last_stream_), values));
    const Vote vote = shim::ReadTally(values.data());
    const bool overflow = vote.bad_gradient > 0;
    result = {overflow, vote.grad_norm.value_or(std::nan("")),
              values[kStop] > 0 || (overflow && stops_ && !skips_overflow_)};
    return absl::OkStatus();
  }

  absl::Status Checkpoint(const std::string& given, std::span<const StepInput::Entry> tensors,
                          Stream stream) {
    std::string path;
    GW_RETURN_IF_ERROR(Take(shim::PathOf(given), path));
    std::vector<Collector::Item> items;
    for (const auto& [id, tensor] : tensors) {
      if (KindOf(id) != Kind::kParam && KindOf(id) != Kind::kOptimizerState) {
        return absl::InvalidArgumentError("Checkpoint takes parameters and optimizer state");
      }
      items.push_back({static_cast<uint32_t>(id)});
      GW_RETURN_IF_ERROR(Take(ReadingOf(tensor, {}), items.back().reading));
    }
    GW_RETURN_IF_ERROR(vote_failure_);                  // The stream may never finish.
    GW_RETURN_IF_ERROR(votes_->Read(stream).status());  // Only the device counts a graph's steps.
    rank_.DeclareCheckpoint(path, items, Rates(), false, stream);
    return absl::OkStatus();
  }

  void Close() {
    if (std::exchange(closed_, true) || !collector_) return;
    const bool unwinding = std::uncaught_exceptions() > exceptions_at_start_;
    rank_.ReadMail(stops_);
    rank_.Close({.last = outcome_,
                 .crash = unwinding ? "a C++ exception" : "",
                 .secondary = !vote_failure_.ok()},
                {}, tally(), stream_);
  }

  shim::Rank& rank() { return rank_; }
  double* tally() const { return votes_->data(); }
  void set_outcome(Outcome outcome) { outcome_ = outcome; }

 private:
  // `votes_` holds the ballot, which becomes the tally, and after it the ballot of a rank that
  // cannot measure.
  static constexpr size_t kAbstention = kVoteSize;

  template <class T>
  static absl::Status Take(absl::StatusOr<T> result, T& value) {
    GW_RETURN_IF_ERROR(result.status());
    value = *std::move(result);
    return absl::OkStatus();
  }

  absl::Status Introduce(const WatchOptions& options, const Address& address) {
    const shim::Introduction introduction(options.job, address, options.rank, options.world_size);
    std::vector<double> values = introduction.Offer();
    std::unique_ptr<DeviceArray> array;
    GW_RETURN_IF_ERROR(Take(MakeArray(options.cuda_device, values), array));
    GW_RETURN_IF_ERROR(channel_->Sum(array->data(), values.size(), stream_));
    GW_RETURN_IF_ERROR(Take(array->Read(stream_), values));
    hello_ = introduction.Conclude(values);
    hello_.device = options.cuda_device < 0 ? "cpu" : absl::StrCat("cuda:", options.cuda_device);
    return absl::OkStatus();
  }

  Kind KindOf(TensorId id) {
    const std::lock_guard lock(mutex_);
    return static_cast<size_t>(id) < kinds_.size() ? kinds_[static_cast<size_t>(id)]
                                                   : Kind::kUnknown;
  }

  // Sorts the input into what is read now, and what is read only if the step is bad.
  absl::Status Sort(const StepInput& input, Scale scale) {
    now_.clear();
    if_bad_.clear();
    if (input.loss) {
      GW_RETURN_IF_ERROR(
          Take(ReadingOf(*input.loss, {}), now_.emplace_back(Collector::Item{loss_id_}).reading));
    }
    std::array<Schedule::Read, std::size(kKinds)> reads{};
    for (size_t kind = 0; collector_ && kind < reads.size(); ++kind) {
      reads[kind] = collector_->AtVote(kKinds[kind].kind);
    }
    for (const auto& [id, tensor] : input.tensors) {
      const Kind kind = KindOf(id);
      if (PassOf(kind) != Pass::kAtVote || kind == Kind::kUnknown || kind == Kind::kLoss) {
        return absl::InvalidArgumentError(
            "EndStep takes gradients, parameters and optimizer state");
      }
      Collector::Item item{static_cast<uint32_t>(id)};
      GW_RETURN_IF_ERROR(
          Take(ReadingOf(tensor, kind == Kind::kGrad ? scale : Scale{}), item.reading));
      const Schedule::Read read = reads[static_cast<size_t>(kind)];
      if (read == Schedule::Read::kYes) now_.push_back(item);
      if (read == Schedule::Read::kIfStepIsBad) if_bad_.push_back(item);
    }
    const std::lock_guard lock(mutex_);
    if (collector_) collector_->Expect(gradients_);
    return absl::OkStatus();
  }

  std::vector<double> Rates() const {
    return learning_rate_ ? std::vector{*learning_rate_} : std::vector<double>();
  }

  absl::Status Abstain() { return votes_->Copy(0, kAbstention, kVoteSize, last_stream_); }

  const bool stops_;
  Hello hello_;
  Stream stream_ = nullptr;
  Stream last_stream_ = nullptr;
  std::unique_ptr<shim::Channel> channel_;
  absl::Status vote_failure_;
  std::unique_ptr<DeviceArray> votes_;
  shim::Rank rank_;
  Collector* collector_ = nullptr;  // Null if the kernels cannot serve.
  bool closed_ = false;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  uint32_t loss_id_ = 0;
  Outcome outcome_ = Outcome::kUnknown;
  bool skips_overflow_ = false;
  std::optional<double> learning_rate_;
  std::vector<Collector::Item> now_;
  std::vector<Collector::Item> if_bad_;

  std::mutex mutex_;
  std::vector<Kind> kinds_ = {Kind::kLoss};  // By id.
  std::vector<uint32_t> gradients_;
};

Status Watch::Create(const WatchOptions& options, std::unique_ptr<Watch>* watch) noexcept {
  return Guarded([&] {
    if (watch == nullptr) return absl::InvalidArgumentError("watch is null");
    auto impl = std::make_unique<Impl>(options.stop_on);
    GW_RETURN_IF_ERROR(impl->Open(options));
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): Guarded handles it.
    watch->reset(new Watch(std::move(impl)));
    return absl::OkStatus();
  });
}

Watch::Watch(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Watch::~Watch() { Close(); }

Status Watch::Register(const std::string& name, TensorKind kind, TensorId* id,
                       std::optional<Copies> copies) noexcept {
  return Guarded([&] {
    return id == nullptr ? absl::InvalidArgumentError("id is null")
                         : impl_->Register(name, kind, *id, copies);
  });
}

Status Watch::Observe(TensorId id, const Tensor& tensor, void* stream,
                      LossScale loss_scale) noexcept {
  return Guarded([&] { return impl_->Observe(id, tensor, stream, loss_scale); });
}

void Watch::CountEvaluation() noexcept { impl_->CountEvaluation(); }

Status Watch::EndStep(const StepInput& input) noexcept {
  return Guarded([&] { return impl_->EndStep(input); });
}

Status Watch::Result(StepResult* result) noexcept {
  return Guarded([&] {
    return result == nullptr ? absl::InvalidArgumentError("result is null")
                             : impl_->Result(*result);
  });
}

const double* Watch::overflow_on_device() const noexcept { return impl_->tally() + kBadGradient; }

void Watch::SetApplied(bool applied) noexcept {
  impl_->set_outcome(applied ? Outcome::kApplied : Outcome::kSkipped);
}

void Watch::SetPaused(bool paused) noexcept { impl_->rank().Pause(paused); }

Status Watch::Note(const std::string& name, std::vector<std::string> values) noexcept {
  return Guarded([&] {
    const auto length = values.size() == 1 ? std::nullopt : std::optional<uint32_t>(values.size());
    impl_->rank().AddNote({name, std::move(values), length});
    return absl::OkStatus();
  });
}

Status Watch::Checkpoint(const std::string& path, const std::vector<StepInput::Entry>& tensors,
                         void* stream) noexcept {
  return Guarded([&] { return impl_->Checkpoint(path, tensors, stream); });
}

Status Watch::Incidents(std::vector<std::string>* incidents) noexcept {
  return Guarded([&] {
    if (incidents == nullptr) return absl::InvalidArgumentError("incidents is null");
    impl_->rank().ReadMail(false);
    *incidents = impl_->rank().WithIncidents(std::mem_fn(&shim::Incidents::All));
    return absl::OkStatus();
  });
}

void Watch::Close() noexcept {
  [[maybe_unused]] const Status ignored = Guarded([&] {
    impl_->Close();
    return absl::OkStatus();
  });
}

}  // namespace gradwatch
