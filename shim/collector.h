#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "proto/address.h"
#include "proto/records.h"
#include "shim/plan.h"
#include "shim/sender.h"

namespace gradwatch::shim {

// Observations of transient tensors in one step. More are left out, and counted.
inline constexpr size_t kMaxTransientRows = kMaxRows - kMaxTensors;

// One rank's side of gradwatch, behind both the Python and the C++ interface. A step is any number
// of Observe calls, from any thread, and then, from the training thread, Vote, the caller's
// all-reduce of the ballot, and Finish. No call waits for the device or for the daemon.
//
// In a forked child it is inert: every call returns at once, and nothing is sent.
class Collector {
 public:
  struct Item {
    uint32_t tensor;
    Reading reading;
    bool quiet = false;  // Read for the vote, but sent only if the step is bad.
    bool histogram = false;
  };

  // With no address it only votes.
  Collector(std::unique_ptr<Backend> backend, std::optional<Address> address, Hello hello);
  ~Collector();

  // Adds a tensor to the table, and returns its id.
  absl::StatusOr<uint32_t> Register(TensorInfo tensor);

  // Reads a tensor that may change or go as soon as `stream` moves on.
  absl::Status Observe(const Item& item, Stream stream);

  // Notes that a tensor should have been observed in this step. If it was not, it counts as absent.
  void Expect(std::span<const uint32_t> tensors);

  // Tells the daemon that the process is busy with something other than training.
  void CountEvaluation();

  // Reads `items`, and writes this rank's kVoteSize doubles to `ballot`, on the device.
  absl::Status Vote(std::span<const Item> items, double* ballot, Stream stream);

  // Ends the step, given the sum of all ballots. `if_nonfinite` is read only on a bad step.
  absl::Status Finish(const StepFacts& facts, std::span<const Item> if_nonfinite,
                      const double* tally, Scale loss_scale, Stream stream);

  // Whether a bad step has come back from the device since the last call.
  bool TakeOverflow();

  // Sends the unfinished step, if there is one, and the goodbye; waits two seconds at most.
  // `scratch` is room for a ballot on the device. `error` says why collection is being given up.
  void Close(Outcome last, double* scratch, Stream stream, const std::string& error = "");

  Sender::Counters counters() const;

 private:
  struct State;

  bool inert() const;
  void FollowCapture(Stream stream);
  absl::Status AddTasks(std::span<const Item> items);
  absl::Status AddHistograms(std::span<const Item> items, size_t row_limit, Stream stream);
  absl::Status Publish(const double* tally, Scale loss_scale, Stream stream);

  const uint64_t forks_;
  // Never freed in a forked child, where its thread is gone and its locks may be held.
  std::unique_ptr<State> state_;
};

}  // namespace gradwatch::shim
