#pragma once

#include <span>
#include <vector>

#include "kernels/histogram.h"
#include "kernels/summary.h"
#include "kernels/task.h"

namespace gradwatch::cpu {

// Summarizes tensors in host memory, on up to `threads` threads if they are large. The order of
// every merge is fixed, so the result does not depend on the thread count, strides or alignment.
std::vector<Summary> Summarize(std::span<const Reading> readings, int threads = 1);

inline Summary Summarize(const Reading& reading, int threads = 1) {
  return Summarize(std::span(&reading, 1), threads).front();
}

Histogram CountExponents(const Reading& reading);

}  // namespace gradwatch::cpu
