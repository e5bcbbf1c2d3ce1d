#include "kernels/cuda/launcher.h"

#include <algorithm>

namespace gradwatch::cuda {

absl::Status Scratch::Allocate(Arena& arena, uint32_t room) {
  spans = room;
  GW_RETURN_IF_ERROR(arena.OnDevice(finished, SummarizeLaunch::kMaxEntries));
  return arena.OnDevice(partials, room);
}

absl::Status Launcher::Allocate(Arena& arena, Staging& staging, const Scratch& scratch,
                                size_t entries) {
  staging_ = &staging;
  scratch_ = scratch;
  capacity_ = entries;
  return arena.OnDevice(entries_, entries);
}

Launcher Launcher::Frozen(Arena& arena, const Scratch& scratch) {
  Launcher launcher;
  launcher.arena_ = &arena;
  launcher.scratch_ = scratch;
  return launcher;
}

absl::Status Launcher::Run(std::span<const Task> tasks, uint32_t spans, Row* first,
                           SummarizeLaunch launch, cudaStream_t stream) {
  launch.partials = scratch_.partials;
  launch.finished = scratch_.finished;
  for (std::span<const Task> rest = tasks; !rest.empty();) {
    const std::span<const Task> part = rest.first(std::min(rest.size(), capacity_));
    launch.rows = first + (part.front().row - tasks.front().row);
    GW_RETURN_IF_ERROR(RunAtOnce(part, spans, launch, stream));
    rest = rest.subspan(part.size());
  }
  return absl::OkStatus();
}

// All of `tasks` fit in the device's list.
absl::Status Launcher::RunAtOnce(std::span<const Task> tasks, uint32_t spans,
                                 SummarizeLaunch& launch, cudaStream_t stream) {
  wanted_.clear();
  for (const Task& task : tasks) {
    wanted_.push_back({task, Division::Of(task.reading.view, task.reading.any_order, spans)});
    wanted_.back().task.row -= tasks.front().row;
  }
  for (size_t begin = 0, end = 0; begin < wanted_.size(); begin = end) {
    const size_t limit = std::min<size_t>(wanted_.size(), begin + SummarizeLaunch::kMaxEntries);
    for (launch.spans = 0;
         end < limit && launch.spans + wanted_[end].division.spans <= scratch_.spans; ++end) {
      wanted_[end].first_span = launch.spans;
      launch.spans += wanted_[end].division.spans;
    }
    launch.entries = end - begin;
    const size_t carried = std::min(launch.entries, SummarizeLaunch::kCarried);
    std::copy_n(&wanted_[begin], carried, launch.carried);
    if (carried < launch.entries && staging_ == nullptr) {
      GW_RETURN_IF_ERROR(arena_->OnDevice(entries_, launch.entries, &wanted_[begin]));
      launch.uncarried = entries_;
    } else if (carried < launch.entries) {
      GW_RETURN_IF_ERROR(Upload(begin + carried, end, stream));
      launch.uncarried = entries_ + begin;
    }
    GW_CUDA(Launch(launch, stream));
  }
  return absl::OkStatus();
}

absl::Status Launcher::RunUpdates(std::span<const UpdateReading> readings, Row* first,
                                  cudaStream_t stream) const {
  static_assert(sizeof(UpdateSums) <= sizeof(Summary));
  constexpr int64_t kElementsInSpan = 64 << 10;
  UpdateLaunch launch{.partials = reinterpret_cast<UpdateSums*>(scratch_.partials),
                      .finished = scratch_.finished};
  for (size_t next = 0; next < readings.size();) {
    launch.rows = first + next;
    launch.entries = 0;
    for (uint32_t end = 0; next < readings.size() && launch.entries < UpdateLaunch::kCarried;) {
      end += std::min(readings[next].count / kElementsInSpan + 1, kMaxSpans);
      if (end > scratch_.spans) break;
      launch.ends[launch.entries] = end;
      launch.readings[launch.entries++] = readings[next++];
    }
    GW_CUDA(Launch(launch, stream));
  }
  return absl::OkStatus();
}

absl::Status Launcher::Upload(size_t begin, size_t end, cudaStream_t stream) {
  // No real entry equals a default one, which has no span.
  on_device_.resize(std::max(on_device_.size(), end));
  while (begin < end && wanted_[begin] == on_device_[begin]) ++begin;
  while (begin < end && wanted_[end - 1] == on_device_[end - 1]) --end;
  const auto changed = std::span(wanted_).subspan(begin, end - begin);
  GW_RETURN_IF_ERROR(staging_->Copy(entries_ + begin, std::as_bytes(changed), stream));
  std::copy(changed.begin(), changed.end(), on_device_.data() + begin);
  return absl::OkStatus();
}

}  // namespace gradwatch::cuda
