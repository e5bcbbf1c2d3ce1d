// Sums an optimizer's update. The last block of a reading adds up all of its blocks' sums, in an
// order that is fixed, so equal inputs give equal bits.
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/launches.h"

namespace gradwatch::cuda {
namespace {

// A thread asks for this many elements of each array before it uses any, to keep memory busy.
constexpr int kInFlight = 4;

// Beyond the end they are zero, which adds nothing to any sum.
__device__ __forceinline__ void LoadFloats(const UpdateReading& reading, int part, int64_t first,
                                           float (&values)[kInFlight]) {
  WithFormat(reading.dtypes[part], [&](auto format) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t index = first + int64_t{i} * kThreads;
      values[i] = index < reading.count ? FloatAt<decltype(format)>(reading.data[part], index) : 0;
    }
  });
}

__device__ __forceinline__ UpdateSums SumOfThread(const UpdateReading& reading, uint32_t span,
                                                  uint32_t spans) {
  constexpr int64_t kTile = int64_t{kInFlight} * kThreads;
  const UpdateFactors factors = UpdateFactors::Of(reading);
  UpdateSums sums;
#pragma unroll 1
  for (int64_t at = span * kTile + threadIdx.x; at < reading.count; at += spans * kTile) {
    float parts[UpdateReading::kParts][kInFlight];
#pragma unroll
    for (int part = 0; part < UpdateReading::kParts; ++part) {
      LoadFloats(reading, part, at, parts[part]);
    }
    float update = 0;
    float surprise = 0;
    float weight = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float inverse =
          1 / (sqrtf(parts[UpdateReading::kVariance][i] * factors.variance) + factors.epsilon);
      const float u = parts[UpdateReading::kMomentum][i] * inverse * factors.momentum;
      const float s = parts[UpdateReading::kGradient][i] * inverse;
      update += u * u;
      surprise += s * s;
      weight += parts[UpdateReading::kWeight][i] * parts[UpdateReading::kWeight][i];
    }
    sums.Add({.update = update, .surprise = surprise, .weight = weight});
  }
  return sums;
}

__global__ void __launch_bounds__(kThreads, 2)
    UpdateKernel(const __grid_constant__ UpdateLaunch launch) {
  __shared__ Workspace workspace;
  __shared__ bool is_last;
  const auto add = [](UpdateSums a, const UpdateSums& b) {
    a.Add(b);
    return a;
  };
  uint32_t entry = 0;
  while (blockIdx.x >= launch.ends[entry]) ++entry;
  const uint32_t first = entry == 0 ? 0 : launch.ends[entry - 1];
  const uint32_t spans = launch.ends[entry] - first;
  const UpdateReading& reading = launch.readings[entry];

  const UpdateSums own = AllReduce(workspace, SumOfThread(reading, blockIdx.x - first, spans), add);
  if (threadIdx.x == 0) {
    launch.partials[blockIdx.x] = own;
    __threadfence();
    is_last = atomicAdd(&launch.finished[entry], 1U) == spans - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  UpdateSums sums;
  for (uint32_t span = threadIdx.x; span < spans; span += kThreads) {
    const volatile UpdateSums& other = launch.partials[first + span];  // Past this block's cache.
    sums.Add({.update = other.update, .surprise = other.surprise, .weight = other.weight});
  }
  sums = AllReduce(workspace, sums, add);
  if (threadIdx.x != 0) return;
  launch.finished[entry] = 0;
  WriteUpdate(reading, sums, launch.rows[entry]);
}

}  // namespace

cudaError_t Launch(const UpdateLaunch& launch, cudaStream_t stream) {
  return LaunchKernel(UpdateKernel, launch, launch.ends[launch.entries - 1], stream);
}

}  // namespace gradwatch::cuda
