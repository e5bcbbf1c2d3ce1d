// The vector loops, compiled for every instruction set and picked at run time.
#pragma once

#include <cstdint>

#include "kernels/summary.h"
#include "kernels/task.h"

namespace gradwatch::cpu {

// Fits the L2 cache of any server core, for the passes that read a chunk again, and is long enough
// that reducing the vectors and merging cost about 2% of it.
inline constexpr int64_t kChunkBytes = int64_t{64} << 10;

// Also bounded by what a 16-bit lane can count.
constexpr int64_t ChunkElements(DType dtype) { return kChunkBytes / Greater(SizeOf(dtype), 2); }

// Summarizes, as stored, the `count` adjacent elements at `data`: the chunk of `reading` that
// begins at index `start`. The indices of the result all point at `start`.
Summary ScanChunk(const Reading& reading, double divisor, const void* data, int64_t start,
                  int64_t count);

// The position of the first of `count` adjacent elements with a magnitude, as Format::Bits, from
// `least` to `most`; or `count`.
int64_t FindMagnitude(DType dtype, const void* data, int64_t count, uint64_t least, uint64_t most);

// The instruction set in use, such as "AVX2".
const char* TargetName();

// For benchmarks: from now on, nothing wider than AVX2 is used.
void LimitToAvx2();

}  // namespace gradwatch::cpu
