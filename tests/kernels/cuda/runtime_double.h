// A CUDA runtime whose streams run as late as the rules allow: nothing runs until someone waits for
// it, and then only that stream and what it was told to wait for. A missing wait, or a buffer that
// is reused too early, therefore gives a wrong result. New memory is full of junk, and calls that
// would spoil a capture fail as CUDA's headers say that they do.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

namespace gradwatch::testing {

struct CallCounts {
  int launches = 0;
  int copies_to_host = 0;
  int other_copies = 0;
  int syncs = 0;
  int allocations = 0;  // Memory, events and streams.
  int frees = 0;

  bool operator==(const CallCounts&) const = default;
};

// The calls since the last time.
CallCounts TakeCounts();

cudaStream_t NewStream();

// Work of the trainer's own.
void Enqueue(cudaStream_t stream, std::function<void()> work);

// Lets the device catch up with one stream, or with all. Not counted as a sync.
void Run(cudaStream_t stream);
void RunAll();

using Graph = std::vector<std::function<void()>>;
Graph Capture(cudaStream_t stream, const std::function<void()>& record);
void Replay(const Graph& graph, cudaStream_t stream);

// Makes a device whose results are wrong: it runs nothing that is launched on it.
inline constexpr int kBrokenDevice = 3;

}  // namespace gradwatch::testing
