// Summarizes any number of tensors in one launch. Each block measures one span of one tensor. The
// block that finishes a tensor last merges its spans, in a fixed order, and finds its indices.
#include "kernels/chunk.h"
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/fast_pass.cuh"
#include "kernels/cuda/launches.h"

namespace gradwatch::cuda {
namespace {

// With two blocks on a multiprocessor this keeps 32 KiB in flight, twice what an H100 needs to
// cover its memory's latency.
constexpr uint32_t kLoadsInFlight = 4;

// The passes of MeasureChunk. All threads call each, and all get its result.
template <class F>
struct Passes {
  using Bits = typename F::Bits;
  using Float = typename F::Float;

  Elements<F> elements;
  Thresholds<F> thresholds;
  Workspace& workspace;

  __device__ __forceinline__ Scan<F> Fast() const {
    FastPass<F> pass(thresholds);
    elements.template Visit<kLoadsInFlight>(
        [&](const uint4& vector, uint32_t, uint32_t weight) { pass.AddVector(vector, weight); },
        [&](Bits bits, uint32_t, uint32_t weight) { pass.AddElement(bits, weight); });
    return AllReduce(workspace, pass.Finish(), [](const Scan<F>& a, const Scan<F>& b) {
      return Scan<F>{Widest(a.extremes, b.extremes),
                     Plus(a.sums, b.sums),
                     a.zeros + b.zeros,
                     a.near_zero + b.near_zero,
                     a.unrepresentable + b.unrepresentable,
                     a.fingerprint + b.fingerprint};
    });
  }

  __device__ __forceinline__ Census<F> CountNonFinite() const {
    Census<F> census;
    elements.VisitEach([&](Bits bits, uint32_t, uint32_t) {
      const bool finite = (bits & F::kMagnitude) < F::kNonFinite;
      if (finite) census.extremes = Widest(census.extremes, ExtremesOf<F>(bits));
      census.nonfinite += !finite;
      census.pos_inf += F::kHasInfinity && bits == F::kNonFinite;
      census.neg_inf += F::kHasInfinity && bits == (F::kNonFinite | F::kSign);
    });
    return AllReduce(workspace, census, [](const Census<F>& a, const Census<F>& b) {
      return Census<F>{Widest(a.extremes, b.extremes), a.nonfinite + b.nonfinite,
                       a.pos_inf + b.pos_inf, a.neg_inf + b.neg_inf};
    });
  }

  __device__ __forceinline__ Sums<F> Careful(Float factor, Float center) const {
    Sums<F> total;
    Sums<F> run;
    uint32_t run_length = 0;
    elements.VisitEach([&](Bits bits, uint32_t, uint32_t) {
      if ((bits & F::kMagnitude) >= F::kNonFinite) return;
      const Float value = ToFloat<F>(bits) * factor;
      const Float deviation = value - center;
      run = Plus<F>(run, {deviation, deviation * deviation, std::fabs(value)});
      if (++run_length % 16 != 0) return;
      total = Plus(total, run);
      run = {};
    });
    return AllReduce(workspace, Plus(total, run),
                     [](const Sums<F>& a, const Sums<F>& b) { return Plus(a, b); });
  }
};

__device__ __forceinline__ uint32_t ChunkLength(const TensorView& view, int64_t chunk,
                                                int64_t start) {
  return static_cast<uint32_t>(Lesser(chunk, view.count - start));
}

// Thread 0 merges the span's chunks into `span`.
template <class F>
__device__ __forceinline__ void MeasureSpan(const Reading& reading, const Division& division,
                                            uint32_t number, Workspace& workspace, Summary& span) {
  const auto thresholds = Thresholds<F>::For(reading.scale.Divisor(), reading.narrow);
  const int64_t end = Lesser(reading.view.count, (number + 1) * division.span);
  for (int64_t start = number * division.span; start < end; start += division.chunk) {
    const uint32_t count = ChunkLength(reading.view, division.chunk, start);
    const Passes<F> passes{{reading.view, start, count}, thresholds, workspace};
    const Chunk<F> chunk = MeasureChunk<F>(passes, count);
    if (threadIdx.x == 0) span = Merge(span, SummaryOf(chunk, start, count));
  }
}

// `tensor` is shared, and visible to all threads before; to thread 0 after.
template <class F>
__device__ __forceinline__ void FindIndices(const TensorView& view, int64_t chunk,
                                            Workspace& workspace, Summary& tensor) {
  ResolveIndices<F>(tensor, [&](int64_t& index, Sought<F> sought) {
    const int64_t start = index;
    uint32_t first = UINT32_MAX;
    const Elements<F> elements(view, start, ChunkLength(view, chunk, start));
    elements.VisitEach([&](typename F::Bits bits, uint32_t at, uint32_t) {
      const typename F::Bits magnitude = bits & F::kMagnitude;
      if (magnitude >= sought.least && magnitude <= sought.most) first = Lesser(first, at);
    });
    first = AllReduce(workspace, first, [](uint32_t a, uint32_t b) { return Lesser(a, b); });
    if (threadIdx.x == 0) index = first == UINT32_MAX ? kNoIndex : start + first;
  });
}

__device__ __forceinline__ void MergeSpans(const Summary* spans, uint32_t count,
                                           Workspace& workspace, Summary& tensor) {
  constexpr uint32_t kRoom = Lesser<uint32_t>(Workspace::kBytes / sizeof(Summary), kThreads);
  Summary* const merged = workspace.As<Summary>();
  if (threadIdx.x < Lesser(count, kRoom)) {
    merged[threadIdx.x] = spans[threadIdx.x];
#pragma unroll 1
    for (uint32_t i = threadIdx.x + kRoom; i < count; i += kRoom) {
      merged[threadIdx.x] = Merge(merged[threadIdx.x], spans[i]);
    }
  }
  __syncthreads();
  ReduceShared(merged, Lesser(count, kRoom),
               [](const Summary& a, const Summary& b) { return Merge(a, b); });
  if (threadIdx.x == 0) tensor = merged[0];
}

// What a block works on. In shared memory, where the strides can be indexed by a variable.
struct Assignment {
  Task task;
  Division division;
  uint32_t number;       // Of the task.
  uint32_t first_block;  // Of the task.
  bool last;             // Whether this block was the last of the task's to finish.
  Summary summary;
};

__device__ __forceinline__ void Assign(const SummarizeLaunch& launch, Assignment& work) {
  const uint32_t first_spans = Division::Of(launch.first.reading.view).spans;
  if (blockIdx.x < first_spans) {
    work.task = launch.first;
    work.number = work.first_block = 0;
  } else {
    uint32_t low = 0;
    for (uint32_t high = launch.entries; high - low > 1;) {
      const uint32_t middle = (low + high) / 2;
      const bool before = launch.table[middle].first_block <= blockIdx.x - first_spans;
      low = before ? middle : low;
      high = before ? high : middle;
    }
    work.task = launch.table[low].task;
    work.task.row += launch.first.row;
    work.number = low + 1;
    work.first_block = first_spans + launch.table[low].first_block;
  }
  work.division = Division::Of(work.task.reading.view);
  work.summary = {};
}

__global__ void __launch_bounds__(kThreads, 2) SummarizeKernel(const SummarizeLaunch launch) {
  if (launch.only_if_nonfinite != nullptr && !SawNonFinite(launch.only_if_nonfinite)) return;
  __shared__ Workspace workspace;
  __shared__ uint64_t storage[sizeof(Assignment) / 8];  // A shared variable has no constructor.
  Assignment& work = *reinterpret_cast<Assignment*>(storage);
  const Reading& reading = work.task.reading;
  if (threadIdx.x == 0) Assign(launch, work);
  __syncthreads();

  WithFormat(reading.view.dtype, [&](auto format) {
    MeasureSpan<decltype(format)>(reading, work.division, blockIdx.x - work.first_block, workspace,
                                  work.summary);
  });

  if (work.division.spans > 1) {
    if (threadIdx.x == 0) {
      launch.partials[blockIdx.x] = work.summary;
      __threadfence();  // The partial is out before the count says so,
      work.last = atomicAdd(&launch.finished[work.number], 1) == work.division.spans - 1;
      __threadfence();  // and the others are read only after it has.
      if (work.last) launch.finished[work.number] = 0;
    }
    __syncthreads();
    if (!work.last) return;
    MergeSpans(launch.partials + work.first_block, work.division.spans, workspace, work.summary);
  }
  __syncthreads();

  WithFormat(reading.view.dtype, [&](auto format) {
    FindIndices<decltype(format)>(reading.view, work.division.chunk, workspace, work.summary);
  });
  if (threadIdx.x == 0) {
    launch.rows[work.task.row] = {reading.Finish(work.summary, reading.scale.Divisor()),
                                  work.task.role};
    if (launch.progress != nullptr) TellHost(launch.progress, launch.mark);
  }
}

}  // namespace

cudaError_t Launch(const SummarizeLaunch& launch, uint32_t blocks, cudaStream_t stream) {
  return LaunchKernel(SummarizeKernel, launch, blocks, stream);
}

}  // namespace gradwatch::cuda
