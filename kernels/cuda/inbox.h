#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"

namespace gradwatch::cuda {

// Frames on their way from the device to the sender thread, in pinned memory. The training thread
// adds them and the sender thread collects them; when there is no room, a frame is lost.
class Inbox {
 public:
  static constexpr size_t kBytes = FrameBytes(kMaxRows);
  static constexpr size_t kMaxFrames = 256;

  absl::Status Allocate(Arena& arena);

  // Copies a sealed frame in stream order.
  absl::Status Fetch(const FrameHeader* frame, uint32_t rows, cudaStream_t stream);

  // Gives a captured step a ring of its own, for its replays to write to.
  absl::Status AddRing(Arena& arena, SealLaunch& launch);

  // Takes the oldest frame that has arrived.
  bool Collect(Frame& frame);

 private:
  struct Copy {
    size_t offset;
    size_t bytes;
    cudaEvent_t done;
  };
  struct Ring {
    RingCounters* counters;
    uint32_t slots;
    size_t frame_bytes;
  };

  std::optional<size_t> FindRoom(size_t bytes) const;

  std::mutex mutex_;  // Never held while a frame is copied.
  std::byte* buffer_ = nullptr;
  std::vector<cudaEvent_t> free_events_;
  std::deque<Copy> copies_;
  std::vector<Ring> rings_;
};

}  // namespace gradwatch::cuda
