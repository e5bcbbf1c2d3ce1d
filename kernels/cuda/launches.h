// What the host hands to each kernel, and the functions that launch them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/frame.h"
#include "kernels/task.h"

// Emulation under a sanitizer uses fewer, since each is a thread of the host.
#ifndef GRADWATCH_CUDA_THREADS
#define GRADWATCH_CUDA_THREADS 256
#endif

namespace gradwatch::cuda {

inline constexpr uint32_t kThreads = GRADWATCH_CUDA_THREADS;

// 32 loads of 16 bytes for each thread: enough to make the block's reduction a small part of the
// chunk, and few enough that a mid-sized tensor still fills the device.
inline constexpr int64_t kChunkBytes = 128 << 10;

// A block takes a span of consecutive chunks. The cap bounds the scratch of a tensor of any size,
// and is still several waves on the largest device.
inline constexpr int64_t kMaxSpans = 4096;

// How a tensor is divided. It depends on the tensor alone, and so does the order of the merges.
struct Division {
  int64_t chunk;
  int64_t span;
  uint32_t spans;  // At least one: an empty tensor has a row to fill too.

  GW_HOST_DEVICE static Division Of(const TensorView& view) {
    const int64_t chunk = kChunkBytes / Greater(SizeOf(view.dtype), 2);
    const int64_t chunks = Greater<int64_t>((view.count + chunk - 1) / chunk, 1);
    const int64_t chunks_in_span = (chunks + kMaxSpans - 1) / kMaxSpans;
    return {chunk, chunk * chunks_in_span,
            static_cast<uint32_t>((chunks + chunks_in_span - 1) / chunks_in_span)};
  }
};

// A task in a table. Its row and its first block are relative, so that an entry stays the same
// from step to step.
struct Entry {
  Task task;
  uint32_t first_block = 0;

  bool operator==(const Entry&) const = default;
};

// The first task travels in the launch itself: it is a transient tensor, or the loss, whose address
// is new each time. The others are in a table that is uploaded only when it changes.
struct SummarizeLaunch {
  Task first;
  const Entry* table = nullptr;
  uint32_t entries = 0;
  Summary* partials = nullptr;   // One for each block.
  uint32_t* finished = nullptr;  // A counter for each task; zero before and after.
  Row* rows = nullptr;
  const double* only_if_nonfinite = nullptr;  // A tally.
  uint64_t* progress = nullptr;               // In mapped host memory.
  uint64_t mark = 0;
};

struct HistogramLaunch {
  Reading reading;
  Row* rows;
};

struct BallotLaunch {
  const Row* rows;
  uint32_t count;
  double* ballot;
  uint64_t* progress;
  uint64_t mark;
};

// The start of a ring of frames in mapped host memory. Each side writes one counter.
struct RingCounters {
  uint64_t written;
  uint64_t collected;
};

struct SealLaunch {
  FrameHeader* frame;  // On the device; its rows follow it.
  uint64_t* sequence;  // On the device, so that it advances when a graph is replayed.
  uint64_t ticket;
  uint32_t rows;
  const double* tally;
  Scale scale;
  uint64_t* progress;
  // In a graph, a copy's destination is frozen, so the kernel copies the frame to the ring itself.
  RingCounters* ring = nullptr;
  uint32_t ring_slots = 0;
};

cudaError_t Launch(const SummarizeLaunch& launch, uint32_t blocks, cudaStream_t stream);
cudaError_t Launch(const HistogramLaunch& launch, cudaStream_t stream);
cudaError_t Launch(const BallotLaunch& launch, cudaStream_t stream);
cudaError_t Launch(const SealLaunch& launch, cudaStream_t stream);

}  // namespace gradwatch::cuda
