#include "kernels/cuda/table.h"

#include <algorithm>
#include <bit>

namespace gradwatch::cuda {

absl::Status Table::Run(std::span<const Task> tasks, SummarizeLaunch launch, cudaStream_t stream) {
  launch.first = tasks.front();
  wanted_.clear();
  uint32_t blocks = 0;
  for (const Task& task : tasks.subspan(1)) {
    wanted_.push_back({task, blocks});
    wanted_.back().task.row -= launch.first.row;
    blocks += Division::Of(task.reading.view).spans;
  }
  if (blocks + size_t{kMaxSpans} > partials_capacity_) {
    // Room for any first task, so that transient tensors never make it grow.
    const size_t capacity = kMaxSpans + (blocks == 0 ? 0 : std::bit_ceil(blocks));
    GW_RETURN_IF_ERROR(arena_.OnDevice(partials_, capacity));
    partials_capacity_ = capacity;
  }
  GW_RETURN_IF_ERROR(Update(stream));
  launch.table = entries_;
  launch.entries = wanted_.size();
  launch.partials = partials_;
  launch.finished = finished_;
  GW_CUDA(Launch(launch, blocks + Division::Of(launch.first.reading.view).spans, stream));
  return absl::OkStatus();
}

absl::Status Table::Update(cudaStream_t stream) {
  if (entries_ == nullptr || wanted_.size() > on_device_.size()) {
    std::vector<Entry> grown = wanted_;
    grown.resize(std::bit_ceil(wanted_.size()));
    GW_RETURN_IF_ERROR(arena_.OnDevice(finished_, grown.size() + 1));
    GW_RETURN_IF_ERROR(arena_.OnDevice(entries_, grown.size(), grown.data()));
    on_device_ = std::move(grown);
    return absl::OkStatus();
  }
  const size_t first =
      std::mismatch(wanted_.begin(), wanted_.end(), on_device_.begin()).first - wanted_.begin();
  size_t end = wanted_.size();
  while (end > first && wanted_[end - 1] == on_device_[end - 1]) --end;
  if (first == end) return absl::OkStatus();

  const absl::StatusOr<Upload*> upload = FreeUpload();
  if (!upload.ok()) return upload.status();
  std::copy_n(&wanted_[first], end - first, (*upload)->entries);
  GW_CUDA(cudaMemcpyAsync(entries_ + first, (*upload)->entries, (end - first) * sizeof(Entry),
                          cudaMemcpyHostToDevice, stream));
  GW_CUDA(cudaEventRecord((*upload)->done, stream));
  std::copy_n(&wanted_[first], end - first, &on_device_[first]);
  return absl::OkStatus();
}

absl::StatusOr<Table::Upload*> Table::FreeUpload() {
  const BesideCapture beside_capture;
  Upload upload;
  const bool is_free = !uploads_.empty() && cudaEventQuery(uploads_.front().done) == cudaSuccess;
  if (is_free || uploads_.size() == kMaxUploads) {
    if (!is_free) GW_CUDA(cudaEventSynchronize(uploads_.front().done));
    upload = uploads_.front();
    uploads_.pop_front();
  } else {
    GW_RETURN_IF_ERROR(arena_.NewEvent(upload.done));
  }
  if (upload.capacity < on_device_.size()) {
    upload.capacity = on_device_.size();
    GW_RETURN_IF_ERROR(arena_.OnHost(upload.entries, upload.capacity));
  }
  return &uploads_.emplace_back(upload);
}

}  // namespace gradwatch::cuda
