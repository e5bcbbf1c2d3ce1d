#include <atomic>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/inbox.h"
#include "kernels/cuda/writers.h"
#include "kernels/histogram.h"

namespace gradwatch::cuda {
namespace {

// Graphs that hold any of our work, and those among them that end a step.
constexpr size_t kMaxGraphs = 256;
constexpr size_t kMaxCapturedSteps = 64;

// What one launch at the vote can take: 32 GB of tensors. A longer list takes several.
constexpr uint32_t kStepSpans = 1 << 16;
constexpr size_t kStepEntries = 4096;

// A step writes one frame on the device, from any number of streams. Events order them: a stream's
// first write waits until the last frame has left, and the vote waits for every stream that wrote.
// Events do not reach across the edge of a capture; whoever launches a graph orders it.
//
// All memory is taken at the start, since PyTorch's cache may later have all the rest. Only a
// capture allocates.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int device) : device_(device) {}

  ~CudaBackend() override {
    // Freeing would wait for a device that may hang, or pull memory from under a graph.
    if (!graphs_.empty() || !writers_.idle()) arena_.Abandon();
  }

  absl::Status Allocate() {
    GW_RETURN_IF_ERROR(arena_.OnDevice(frame_, FrameBytes(kMaxRows)));
    GW_RETURN_IF_ERROR(arena_.OnDevice(replay_rows_, kMaxReplayRows));
    GW_RETURN_IF_ERROR(arena_.OnDevice(sequence_, 1));
    GW_RETURN_IF_ERROR(arena_.OnDevice(turns_, 1));
    GW_RETURN_IF_ERROR(scratch_.Allocate(arena_, kStepSpans));
    GW_RETURN_IF_ERROR(every_step_.Allocate(arena_, staging_, scratch_, kStepEntries));
    GW_RETURN_IF_ERROR(conditional_.Allocate(arena_, staging_, scratch_, kStepEntries));
    GW_RETURN_IF_ERROR(writers_.Allocate(arena_, staging_));
    GW_RETURN_IF_ERROR(staging_.Allocate(arena_));
    GW_RETURN_IF_ERROR(arena_.OnHost(progress_, 1));
    return inbox_.Allocate(arena_);
  }

  absl::Status Observe(std::span<const Task> tasks, uint64_t mark, Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher& launcher) {
      const bool replayed = tasks.front().row >= kFirstReplayRow;
      return launcher.Run(
          tasks, tasks.size() == 1 ? kSpansAlone : kSpansInBucket, RowAt(to, tasks.front().row),
          {.replayed = replayed, .turns = turns_, .progress = progress_, .mark = mark}, to.stream);
    });
  }

  absl::Status ObserveBySample(const Task& task, const Samples& samples, uint64_t mark,
                               Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher& launcher) {
      return launcher.Run(
          {&task, 1}, kSpansAlone, RowAt(to, task.row),
          {.turns = turns_, .progress = progress_, .mark = mark, .samples = samples}, to.stream);
    });
  }

  absl::Status Write(std::span<const Row> rows, uint32_t first, Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      return staging_.Copy(RowAt(to, first), std::as_bytes(rows), to.stream);
    });
  }

  absl::Status TakeReplayed(uint32_t count, uint32_t first, Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      GW_RETURN_IF_ERROR(to.writers->Join(to.stream));
      GW_CUDA(cudaMemcpyAsync(RowAt(to, first), replay_rows_, count * sizeof(Row),
                              cudaMemcpyDeviceToDevice, to.stream));
      GW_CUDA(cudaMemsetAsync(replay_rows_, 0, count * sizeof(Row), to.stream));
      return absl::OkStatus();
    });
  }

  absl::Status Read(std::span<Row> rows, uint32_t first, Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      GW_CUDA(cudaMemcpyAsync(rows.data(), RowAt(to, first), rows.size_bytes(),
                              cudaMemcpyDeviceToHost, to.stream));
      GW_CUDA(cudaStreamSynchronize(to.stream));
      return absl::OkStatus();
    });
  }

  absl::Status CountExponents(const Reading& reading, uint32_t row, Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      if (row < kFirstReplayRow) {
        GW_CUDA(cudaMemsetAsync(RowAt(to, row), 0, kHistogramRows * sizeof(Row), to.stream));
      }
      const Division division = Division::Of(reading.view, reading.any_order, kMaxSpans);
      GW_CUDA(Launch(HistogramLaunch{reading, division, RowAt(to, row)}, to.stream));
      return absl::OkStatus();
    });
  }

  absl::Status MeasureUpdates(std::span<const UpdateReading> readings, uint32_t first,
                              Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher& launcher) {
      return launcher.RunUpdates(readings, RowAt(to, first), to.stream);
    });
  }

  absl::Status Vote(std::span<const Task> tasks, uint32_t count, double* ballot, uint64_t mark,
                    Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      GW_RETURN_IF_ERROR(to.writers->Join(to.stream));
      GW_RETURN_IF_ERROR(RunAtVote(every_step_, tasks, nullptr, to));
      GW_CUDA(Launch(BallotLaunch{RowAt(to, 0), count, ballot, progress_, mark}, to.stream));
      // The step may go on after all, and another stream may then write over the voted rows.
      return to.captured ? absl::OkStatus() : writers_.EndStep(to.stream);
    });
  }

  absl::Status ObserveIfNonFinite(std::span<const Task> tasks, const double* tally,
                                  Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      return RunAtVote(conditional_, tasks, tally, to);
    });
  }

  absl::Status Publish(uint64_t ticket, uint32_t count, const double* tally, Scale scale,
                       Stream stream) override {
    return Enqueue(stream, [&](const Target& to, Launcher&) {
      GW_RETURN_IF_ERROR(to.writers->Join(to.stream));
      SealLaunch seal{to.frame, sequence_, ticket, count, tally, scale, progress_};
      if (to.captured) {
        if (++captured_steps_ > kMaxCapturedSteps) return TooMany(kMaxCapturedSteps, "steps");
        GW_RETURN_IF_ERROR(inbox_.AddRing(arena_, seal));
      }
      GW_CUDA(Launch(seal, to.stream));
      if (to.captured) return absl::OkStatus();
      GW_RETURN_IF_ERROR(inbox_.Fetch(to.frame, count, to.stream));
      return writers_.EndStep(to.stream);
    });
  }

  bool Capturing(Stream stream) override {
    const DeviceScope scope(device_);
    return CaptureOn(static_cast<cudaStream_t>(stream)).has_value();
  }

  bool Collect(Frame& frame) override {
    // The thread is the sender's own, so it can keep the device.
    if (!std::exchange(collector_has_device_, true)) cudaSetDevice(device_);
    return inbox_.Collect(frame);
  }

  uint64_t progress() const override { return std::atomic_ref(*progress_).load(); }

 private:
  // Where a call's work goes.
  struct Target {
    cudaStream_t stream;
    bool captured;
    Writers* writers;
    FrameHeader* frame;
  };

  static std::optional<uint64_t> CaptureOn(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    const bool known = cudaStreamGetCaptureInfo(stream, &status, &id) == cudaSuccess;
    return known && status != cudaStreamCaptureStatusNone ? std::optional(id) : std::nullopt;
  }

  static absl::Status TooMany(size_t limit, const char* what) {
    return absl::OutOfRangeError(absl::StrCat("more than ", limit, " ", what, " were captured"));
  }

  template <class Work>
  absl::Status Enqueue(Stream opaque, Work work) {
    const DeviceScope scope(device_);
    GW_RETURN_IF_ERROR(scope.status());
    Target to{static_cast<cudaStream_t>(opaque), false, &writers_, AsFrame(frame_)};
    if (const std::optional<uint64_t> id = CaptureOn(to.stream)) {
      if (!graphs_.contains(*id)) {
        if (graphs_.size() == kMaxGraphs) return TooMany(kMaxGraphs, "graphs");
        graphs_.emplace(*id, Writers::ForCapture(arena_));
      }
      // A graph keeps writing the rows that it was captured with, so graphs get a frame apart.
      if (captured_frame_ == nullptr) {
        GW_RETURN_IF_ERROR(arena_.OnDevice(captured_frame_, FrameBytes(kMaxRows)));
      }
      to = {to.stream, true, &graphs_.at(*id), AsFrame(captured_frame_)};
    }
    return to.writers->Add(to.stream, [&](Launcher& launcher) { return work(to, launcher); });
  }

  static FrameHeader* AsFrame(std::byte* memory) { return reinterpret_cast<FrameHeader*>(memory); }

  Row* RowAt(const Target& to, uint32_t row) const {
    if (row >= kFirstReplayRow) return replay_rows_ + (row - kFirstReplayRow);
    return reinterpret_cast<Row*>(to.frame + 1) + row;
  }

  absl::Status RunAtVote(Launcher& launcher, std::span<const Task> tasks,
                         const double* only_if_nonfinite, const Target& to) {
    if (tasks.empty()) return absl::OkStatus();
    Launcher frozen = Launcher::Frozen(arena_, scratch_);
    return (to.captured ? frozen : launcher)
        .Run(tasks, kSpansInStep, RowAt(to, tasks.front().row),
             {.only_if_nonfinite = only_if_nonfinite}, to.stream);
  }

  const int device_;
  Arena arena_;
  Staging staging_;
  Inbox inbox_;
  Scratch scratch_;  // For votes, which are ordered among themselves, captured or not.
  Launcher every_step_;
  Launcher conditional_;
  Writers writers_;
  std::map<uint64_t, Writers> graphs_;  // By the id of the capture.
  std::byte* frame_ = nullptr;
  std::byte* captured_frame_ = nullptr;
  Row* replay_rows_ = nullptr;
  uint64_t* sequence_ = nullptr;
  uint64_t* turns_ = nullptr;
  uint64_t* progress_ = nullptr;
  size_t captured_steps_ = 0;
  bool collector_has_device_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(int device) {
  const DeviceScope scope(device);
  GW_RETURN_IF_ERROR(scope.status());
  auto backend = std::make_unique<CudaBackend>(device);
  GW_RETURN_IF_ERROR(backend->Allocate());
  return backend;
}

}  // namespace gradwatch::cuda
