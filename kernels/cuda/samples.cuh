// One block measures one sample. It runs in the launch that summarizes the sample's tensor.
#pragma once

#include "kernels/cuda/block.cuh"
#include "kernels/samples.h"

namespace gradwatch::cuda {

// So many threads share a bin, and take its positions in turn. Neighbours read adjacent features.
inline constexpr uint32_t kThreadsInBin = Greater<uint32_t>(kThreads / Samples::kBins, 1);

struct SampleTotals {
  float squares = 0;
  float squared_sums = 0;
  uint32_t nonzero = 0;
};

// Returns the sum of this thread's part of a bin.
template <class F>
__device__ __forceinline__ float AddUpBin(const TensorView& view, const Samples& samples,
                                          uint32_t sample, uint32_t part, SampleTotals& totals) {
  constexpr int kInFlight = 8;
  float sum = 0;
#pragma unroll 1
  for (int64_t feature = part % Samples::kBins; feature < samples.features;
       feature += Samples::kBins) {
#pragma unroll 1
    for (int64_t first = part / Samples::kBins; first < samples.positions;
         first += int64_t{kInFlight} * kThreadsInBin) {
      float values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t position = first + int64_t{i} * kThreadsInBin;
        const int64_t index = samples.IndexOf(sample, position, feature);
        values[i] = position < samples.positions ? FloatAt<F>(view.data, view.OffsetOf(index)) : 0;
      }
#pragma unroll
      for (const float value : values) {
        sum += value;
        totals.squares += value * value;
        totals.nonzero += value != 0 ? 1 : 0;
      }
    }
  }
  return sum;
}

__device__ __forceinline__ void MeasureSample(const Reading& reading, const Samples& samples,
                                              uint32_t sample, Row* rows, Workspace& workspace) {
  constexpr uint32_t kParts = Samples::kBins * kThreadsInBin;
  static_assert(kParts * sizeof(float) <= Workspace::kBytes);
  float* const sums = workspace.As<float>();
  SampleTotals totals;
  for (uint32_t part = threadIdx.x; part < kParts; part += kThreads) {
    WithFormat(reading.view.dtype, [&](auto format) {
      sums[part] = AddUpBin<decltype(format)>(reading.view, samples, sample, part, totals);
    });
  }
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < Samples::kBins; bin += kThreads) {
    float sum = 0;
    for (uint32_t part = bin; part < kParts; part += Samples::kBins) sum += sums[part];
    totals.squared_sums += sum * sum;
  }
  __syncthreads();  // Before the reduction takes the workspace.
  totals = AllReduce(workspace, totals, [](const SampleTotals& a, const SampleTotals& b) {
    return SampleTotals{a.squares + b.squares, a.squared_sums + b.squared_sums,
                        a.nonzero + b.nonzero};
  });
  if (threadIdx.x != 0) return;
  const double divisor = reading.scale.Divisor();
  WriteSample(SampleSize::Of(totals.squares, totals.squared_sums, totals.nonzero, divisor), sample,
              rows);
}

}  // namespace gradwatch::cuda
