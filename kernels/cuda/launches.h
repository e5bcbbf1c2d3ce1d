// What the host hands to each kernel, and the functions that launch them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/walk.h"
#include "kernels/frame.h"
#include "kernels/samples.h"
#include "kernels/task.h"
#include "kernels/update.h"

// Emulation under a sanitizer uses fewer, since each is a thread of the host.
#ifndef GRADWATCH_CUDA_THREADS
#define GRADWATCH_CUDA_THREADS 256
#endif

namespace gradwatch::cuda {

inline constexpr uint32_t kThreads = GRADWATCH_CUDA_THREADS;

// A task in a launch. Its row is relative, so that an entry stays the same from step to step.
struct Entry {
  Task task;
  Division division;
  uint32_t first_span = 0;  // Among those of the launch.

  bool operator==(const Entry&) const = default;
};

// The first entries travel in the launch itself, which costs no copy: those are transient tensors,
// or the loss, whose addresses are new each time. The others are in a table on the device.
struct SummarizeLaunch {
  static constexpr uint32_t kCarried = 16;
  // Every block looks through all of them, a few for each thread.
  static constexpr uint32_t kMaxEntries = 1024;

  Row* rows = nullptr;
  bool replayed = false;                      // Whether they are replay rows.
  uint64_t* turns = nullptr;                  // Counts transient observations.
  const double* only_if_nonfinite = nullptr;  // A tally.
  uint64_t* progress = nullptr;               // In mapped host memory.
  uint64_t mark = 0;
  Samples samples;  // Of the only entry. Each has a block, after those of the spans.

  Summary* partials = nullptr;   // One for each span.
  uint32_t* finished = nullptr;  // A counter for each entry; zero before and after.
  uint32_t spans = 0;
  uint32_t entries = 0;
  const Entry* uncarried = nullptr;  // Its first kCarried are not used.
  Entry carried[kCarried];
};
static_assert(sizeof(SummarizeLaunch) <= 4096, "Drivers before 530 take no more");

struct HistogramLaunch {
  Reading reading;
  Division division;
  Row* rows;
};

// One block for each span. A reading's spans follow those of the one before.
struct UpdateLaunch {
  static constexpr uint32_t kCarried = 32;

  Row* rows = nullptr;
  UpdateSums* partials = nullptr;  // One for each span.
  uint32_t* finished = nullptr;    // A counter for each reading; zero before and after.
  uint32_t entries = 0;
  uint32_t ends[kCarried] = {};  // Of each reading's spans.
  UpdateReading readings[kCarried];
};
static_assert(sizeof(UpdateLaunch) <= 4096);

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

cudaError_t Launch(const SummarizeLaunch& launch, cudaStream_t stream);
cudaError_t Launch(const HistogramLaunch& launch, cudaStream_t stream);
cudaError_t Launch(const UpdateLaunch& launch, cudaStream_t stream);
cudaError_t Launch(const BallotLaunch& launch, cudaStream_t stream);
cudaError_t Launch(const SealLaunch& launch, cudaStream_t stream);

}  // namespace gradwatch::cuda
