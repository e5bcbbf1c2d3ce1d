// Adds a tensor's exponents to a histogram that starts at zero. Integer sums have no order to fix.
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launches.h"
#include "kernels/histogram.h"

namespace gradwatch::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) HistogramKernel(const HistogramLaunch launch) {
  __shared__ uint32_t bins[kHistogramBins];
  __shared__ uint64_t storage[sizeof(TensorView) / 8];
  TensorView& view = *reinterpret_cast<TensorView*>(storage);
  if (threadIdx.x == 0) view = launch.reading.view;
  for (uint32_t bin = threadIdx.x; bin < kHistogramBins; bin += kThreads) bins[bin] = 0;
  __syncthreads();

  const Division division = Division::Of(view);
  const double divisor = launch.reading.scale.Divisor();
  const int64_t end = Lesser(view.count, (blockIdx.x + 1) * division.span);
  WithFormat(view.dtype, [&](auto format) {
    using F = decltype(format);
    for (int64_t start = blockIdx.x * division.span; start < end; start += division.chunk) {
      const Elements<F> elements(view, start, Lesser(division.chunk, end - start));
      elements.VisitEach([&](typename F::Bits bits, uint32_t, uint32_t) {
        if (const int bin = BinOf<F>(bits, divisor); bin >= 0) atomicAdd(&bins[bin], 1U);
      });
    }
  });
  __syncthreads();

  using Count = unsigned long long;  // atomicAdd's name for it.
  for (uint32_t bin = threadIdx.x; bin < kHistogramBins; bin += kThreads) {
    Count* const row = reinterpret_cast<Count*>(launch.rows + bin / kBinsPerRow);
    if (bins[bin] > 0) atomicAdd(row + bin % kBinsPerRow, Count{bins[bin]});
  }
}

}  // namespace

cudaError_t Launch(const HistogramLaunch& launch, cudaStream_t stream) {
  return LaunchKernel(HistogramKernel, launch, Division::Of(launch.reading.view).spans, stream);
}

}  // namespace gradwatch::cuda
