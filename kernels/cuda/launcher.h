#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/staging.h"

namespace gradwatch::cuda {

// Where the blocks of a launch leave their results for each other. Launches that share it must be
// ordered among themselves.
struct Scratch {
  Summary* partials = nullptr;
  uint32_t* finished = nullptr;
  uint32_t spans = 0;

  // `room` is at least kMaxSpans.
  absl::Status Allocate(Arena& arena, uint32_t room);
};

// Runs lists of tasks, of any length, in as few launches as its scratch allows. Its launches must
// be ordered among themselves.
class Launcher {
 public:
  // Keeps up to `entries` tasks on the device, and copies only those that have changed since the
  // last list. After this it allocates nothing.
  absl::Status Allocate(Arena& arena, Staging& staging, const Scratch& scratch, size_t entries);

  // Gives each long list new memory, which never changes. So it enqueues nothing but launches, and
  // can be captured in a graph.
  static Launcher Frozen(Arena& arena, const Scratch& scratch);

  // `first` is the first task's row, and the others' rows ascend. Each tensor gets about `spans`,
  // and `launch` has the other arguments.
  absl::Status Run(std::span<const Task> tasks, uint32_t spans, Row* first, SummarizeLaunch launch,
                   cudaStream_t stream);

  // Fills one row for each reading, from `first` on.
  absl::Status RunUpdates(std::span<const UpdateReading> readings, Row* first,
                          cudaStream_t stream) const;

 private:
  absl::Status RunAtOnce(std::span<const Task> tasks, uint32_t spans, SummarizeLaunch& launch,
                         cudaStream_t stream);
  absl::Status Upload(size_t begin, size_t end, cudaStream_t stream);

  Arena* arena_ = nullptr;
  Staging* staging_ = nullptr;  // Null if it is frozen.
  Scratch scratch_;
  size_t capacity_ = SIZE_MAX;
  Entry* entries_ = nullptr;
  std::vector<Entry> wanted_;
  std::vector<Entry> on_device_;  // What `entries_` will hold, once the stream gets there.
};

}  // namespace gradwatch::cuda
