// gradwatch for a trainer without PyTorch: find_package(gradwatch), and link gradwatch::shim.
//
// No function here throws, and none but Create, Result, Checkpoint and Close waits for the device,
// the other ranks' devices or the daemon.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#define GRADWATCH_API __attribute__((visibility("default")))

namespace gradwatch {

class [[nodiscard]] Status {
 public:
  enum class Code { kOk, kInvalidArgument, kUnavailable, kInternal };

  Status() = default;
  Status(Code code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  Code code_ = Code::kOk;
  std::string message_;
};

enum class ElementType { kFloat32, kBFloat16, kFloat16, kFloat64, kFloat8E4M3, kFloat8E5M2 };

// Memory on the Watch's device. It must stay as it is until the stream has passed the call.
struct Tensor {
  const void* data = nullptr;
  ElementType type = ElementType::kFloat32;
  std::vector<int64_t> sizes;    // Empty for a scalar.
  std::vector<int64_t> strides;  // In elements. Empty if it is contiguous.
};

enum class TensorKind {
  // For Observe.
  kActivation,          // A module's output, under the module's name.
  kActivationGradient,  // The gradient of that output, under the same name.
  kLocalGradient,       // This rank's own gradient, before it is reduced.
  // For EndStep.
  kGradient,  // Reduced, and not yet clipped.
  kParameter,
  kOptimizerState,
  // For Observe again. What enters this rank's model, as data or from another pipeline stage, must
  // be named "input", or "input[key]" if there are several. If the input is not observed, the
  // rank's first module is blamed for a NaN that it only received. Under a module's name, kInput is
  // that module's input.
  kInput,
  kInputGradient,    // The gradient of that input, under the same name.
  kClippedGradient,  // As the optimizer gets it, after EndStep.
};

enum class TensorId : uint32_t {};

// The ranks that hold the same piece of a gradient or parameter. The piece is counted once among
// them, and checked to be the same on all.
struct Copies {
  int lowest_rank = 0;
  int count = 1;
  bool data_parallel = true;
  // Whether the ranks' pieces, in order of rank, are not the whole tensor in row-major order.
  // Indices into the whole are then left out.
  bool scattered = false;
};

// Sums `count` doubles over all ranks, in place. The values are on the Watch's device, and on a GPU
// the sum must be ordered on `stream`. Returns whether it worked.
using AllReduce = std::function<bool(double* values, size_t count, void* stream)>;

// The least severity of an incident that makes StepResult::stop true.
enum class StopOn { kNever, kCritical, kWarning };

struct WatchOptions {
  std::string job;      // By default GRADWATCH_JOB, or the program's name. Rank 0's is used.
  std::string address;  // By default GRADWATCH_ADDRESS, or the user's own socket.
  int rank = 0;
  int world_size = 1;

  int cuda_device = -1;    // -1 for the CPU.
  void* stream = nullptr;  // A cudaStream_t, for Create and Close.
  int threads = 1;         // For large tensors on the CPU.

  // With more than one rank, one of these two. Give the callback a communicator of its own: a rank
  // that is out of step would otherwise vote into its peers' gradients.
  void* nccl_comm = nullptr;  // An ncclComm_t, which is split and not used again.
  AllReduce all_reduce;

  // Steps between two readings of a kind, alike on all ranks; 0 is never. Parameters and optimizer
  // state have 100 by default, modules' inputs and clipped gradients 0, and the rest 1. The vote
  // reads gradients at every step in any case.
  std::map<TensorKind, uint64_t> every;
  uint64_t histogram_every = 0;  // Steps between histograms of exponents; 0 is never.

  StopOn stop_on = StopOn::kNever;
  std::string resumed_from;  // The checkpoint that was loaded, if any.
};

// What the gradients were multiplied by: `host`, times the float at `device` if there is one.
struct LossScale {
  double host = 1;
  const float* device = nullptr;
};

struct StepInput {
  struct Entry {
    TensorId id;
    Tensor tensor;
  };

  // Give all gradients, parameters and optimizer state at every step; only those that are due are
  // read. Besides their interval, parameters are read in a bad step, and optimizer state just after
  // one.
  std::vector<Entry> tensors;
  std::optional<Tensor> loss;
  std::optional<int64_t> step;  // Without it, steps count from 0.
  std::optional<LossScale> loss_scale;
  std::optional<double> learning_rate;
  bool skips_overflow = false;  // Whether the trainer leaves out the update of a bad step.
  void* stream = nullptr;
};

// The same on every rank.
struct StepResult {
  bool overflow = false;  // Some rank has a non-finite gradient.
  double grad_norm = 0;   // Infinite on an overflow; NaN if some rank could not be measured.
  bool stop = false;      // End the job now, with no update and no save, and exit with status 93.
};

// One rank's watch. Register, Observe, CountEvaluation, SetPaused, Note and Incidents may be called
// from any thread.
class GRADWATCH_API Watch {
 public:
  // Collective.
  static Status Create(const WatchOptions& options, std::unique_ptr<Watch>* watch) noexcept;
  ~Watch();

  // Without `copies`, the piece is this rank's alone.
  Status Register(const std::string& name, TensorKind kind, TensorId* id,
                  std::optional<Copies> copies = std::nullopt) noexcept;

  // Reads a tensor in stream order, if it is due. Call it in execution order, which is how an
  // origin is found. `stream` must live until the step ends.
  Status Observe(TensorId id, const Tensor& tensor, void* stream = nullptr,
                 LossScale loss_scale = {}) noexcept;

  // Call it for each batch of an evaluation, so that the time without steps raises no stall.
  void CountEvaluation() noexcept;

  // Collective: every rank, after the step's last backward and before clipping. A rank whose input
  // is wrong still votes, as unmeasured, and then returns the error. An error is also returned if
  // this vote, or an earlier one, has failed.
  Status EndStep(const StepInput& input) noexcept;

  // The last step's vote. On a GPU it waits for that step's stream.
  Status Result(StepResult* result) noexcept;

  // The number of ranks with a non-finite gradient in the last step, on the device and in stream
  // order, for a kernel that skips the update. The address never changes.
  const double* overflow_on_device() const noexcept;

  // Says what became of the last step's update.
  void SetApplied(bool applied) noexcept;

  // While the job is paused, as for a save, a lack of progress raises no stall. Pauses nest.
  void SetPaused(bool paused) noexcept;

  // Adds a note to the current step. With one value per sample, an incident can name the bad
  // sample.
  Status Note(const std::string& name, std::vector<std::string> values) noexcept;

  // Declares a file or a folder that holds the weights as they are after the latest step. Call it
  // right after the save, on one rank or on all. It waits for the device to read `tensors`: this
  // rank's parameters and optimizer state.
  Status Checkpoint(const std::string& path, const std::vector<StepInput::Entry>& tensors,
                    void* stream = nullptr) noexcept;

  // The incidents of this attempt so far, each as an object of `gradwatch incidents --json`.
  Status Incidents(std::vector<std::string>* incidents) noexcept;

  // Spends up to two seconds sending what is left. Before that, it waits up to a second for a
  // checkpoint that is being written and, with `stop_on`, up to a second for the daemon to judge
  // the last step. The destructor calls Close.
  void Close() noexcept;

 private:
  class Impl;
  explicit Watch(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace gradwatch
