#include "kernels/cuda/inbox.h"

#include <algorithm>
#include <atomic>

namespace gradwatch::cuda {
namespace {

constexpr size_t kRingBytes = size_t{8} << 20;

}  // namespace

absl::Status Inbox::Allocate(Arena& arena) {
  free_events_.resize(kMaxFrames);
  for (cudaEvent_t& event : free_events_) GW_RETURN_IF_ERROR(arena.NewEvent(event));
  return arena.OnHost(buffer_, kBytes);
}

std::optional<size_t> Inbox::FindRoom(size_t bytes) const {
  if (copies_.empty()) return 0;
  if (free_events_.empty()) return std::nullopt;
  const size_t oldest = copies_.front().offset;
  const size_t end = copies_.back().offset + copies_.back().bytes;
  if (end + bytes <= (end > oldest ? kBytes : oldest)) return end;
  return end > oldest && bytes <= oldest ? std::optional<size_t>(0) : std::nullopt;
}

absl::Status Inbox::Fetch(const FrameHeader* frame, uint32_t rows, cudaStream_t stream) {
  const size_t bytes = FrameBytes(rows);
  const std::lock_guard lock(mutex_);
  const std::optional<size_t> offset = FindRoom(bytes);
  if (!offset) return absl::OkStatus();
  GW_CUDA(cudaMemcpyAsync(buffer_ + *offset, frame, bytes, cudaMemcpyDeviceToHost, stream));
  GW_CUDA(cudaEventRecord(free_events_.back(), stream));
  copies_.push_back({*offset, bytes, free_events_.back()});
  free_events_.pop_back();
  return absl::OkStatus();
}

absl::Status Inbox::AddRing(Arena& arena, SealLaunch& launch) {
  const size_t frame_bytes = FrameBytes(launch.rows);
  launch.ring_slots = std::clamp<size_t>(kRingBytes / frame_bytes, 2, kMaxFrames);
  std::byte* memory = nullptr;
  GW_RETURN_IF_ERROR(arena.OnHost(memory, sizeof(RingCounters) + launch.ring_slots * frame_bytes));
  launch.ring = reinterpret_cast<RingCounters*>(memory);
  const std::lock_guard lock(mutex_);
  rings_.push_back({launch.ring, launch.ring_slots, frame_bytes});
  return absl::OkStatus();
}

bool Inbox::Collect(Frame& frame) {
  std::unique_lock lock(mutex_);
  const FrameHeader* oldest = nullptr;
  RingCounters* its_ring = nullptr;
  for (const Ring& ring : rings_) {
    const uint64_t next = ring.counters->collected;
    if (std::atomic_ref(ring.counters->written).load(std::memory_order_acquire) == next) continue;
    const auto* const header =
        reinterpret_cast<const FrameHeader*>(reinterpret_cast<const std::byte*>(ring.counters + 1) +
                                             next % ring.slots * ring.frame_bytes);
    if (oldest == nullptr || header->sequence < oldest->sequence) {
      oldest = header;
      its_ring = ring.counters;
    }
  }
  const std::optional<Copy> copy = copies_.empty() ? std::nullopt : std::optional(copies_.front());
  lock.unlock();

  if (copy) {
    const BesideCapture beside_capture;
    const auto* const header = reinterpret_cast<const FrameHeader*>(buffer_ + copy->offset);
    if (cudaEventQuery(copy->done) == cudaSuccess &&
        (oldest == nullptr || header->sequence < oldest->sequence)) {
      oldest = header;
      its_ring = nullptr;
    }
  }
  if (oldest == nullptr) return false;
  frame.header = *oldest;
  const auto* const rows = reinterpret_cast<const Row*>(oldest + 1);
  frame.rows.assign(rows, rows + oldest->rows);

  if (its_ring != nullptr) {
    std::atomic_ref(its_ring->collected).store(its_ring->collected + 1, std::memory_order_release);
  } else {
    lock.lock();
    free_events_.push_back(copies_.front().done);
    copies_.pop_front();
  }
  return true;
}

}  // namespace gradwatch::cuda
