#pragma once

#include <deque>
#include <span>
#include <vector>

#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"

namespace gradwatch::cuda {

// A list of tasks on the device, with the scratch to run it. Its launches must be ordered among
// themselves. It allocates only to grow, and copies only entries that have changed.
class Table {
 public:
  // The host can be this many changed tables ahead of the device before it has to wait.
  static constexpr size_t kMaxUploads = 64;

  explicit Table(Arena& arena) : arena_(arena) {}

  // Launches `tasks`, at least one. `launch` has the rest of the arguments. A table's first run
  // enqueues nothing but the launch, so a new Table can be captured in a graph.
  absl::Status Run(std::span<const Task> tasks, SummarizeLaunch launch, cudaStream_t stream);

 private:
  // Pinned memory that a copy reads until its event has passed.
  struct Upload {
    Entry* entries = nullptr;
    size_t capacity = 0;
    cudaEvent_t done = nullptr;
  };

  absl::Status Update(cudaStream_t stream);
  absl::StatusOr<Upload*> FreeUpload();

  Arena& arena_;
  std::vector<Entry> wanted_;
  std::vector<Entry> on_device_;  // What `entries_` will hold, once the stream gets there.
  Entry* entries_ = nullptr;
  uint32_t* finished_ = nullptr;
  Summary* partials_ = nullptr;
  size_t partials_capacity_ = 0;
  std::deque<Upload> uploads_;  // Oldest first.
};

}  // namespace gradwatch::cuda
