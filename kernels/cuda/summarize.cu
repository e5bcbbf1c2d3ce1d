// Summarizes any number of tensors in one launch. A block measures one span of one tensor at a
// time. The block that finishes a tensor last merges its spans, in a fixed order, and finds its
// indices. Until then, an index of a Summary is the number of the tile at which to start looking.
#include "kernels/chunk.h"
#include "kernels/cuda/block.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/fast_pass.cuh"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/samples.cuh"

namespace gradwatch::cuda {
namespace {

// The passes of MeasureChunk. All threads call each, and all get its result.
template <class F>
struct Passes {
  using Bits = typename F::Bits;
  using Float = typename F::Float;

  const Elements<F> elements;
  const uint32_t first_tile;
  const Thresholds<F> thresholds;
  Workspace& workspace;
  Peaks<F> peaks;

  __device__ __forceinline__ Scan<F> Fast() {
    FastPass<F> pass(thresholds, first_tile);
    elements.Feed(pass);
    const FastResult<F> result =
        AllReduce(workspace, pass.Finish(), [](FastResult<F> a, const FastResult<F>& b) {
          a.Add(b);
          return a;
        });
    peaks = result.peaks;
    return result.scan;
  }

  __device__ __forceinline__ Census<F> CountNonFinite() const {
    Census<F> census;
    elements.VisitEach(
        [&](Bits bits, uint32_t) {
          const bool finite = (bits & F::kMagnitude) < F::kNonFinite;
          if (finite) census.extremes = Widest(census.extremes, ExtremesOf<F>(bits));
          census.nonfinite += !finite;
          census.pos_inf += F::kHasInfinity && bits == F::kNonFinite;
          census.neg_inf += F::kHasInfinity && bits == (F::kNonFinite | F::kSign);
        },
        [] {});
    return AllReduce(workspace, census, [](const Census<F>& a, const Census<F>& b) {
      return Census<F>{Widest(a.extremes, b.extremes), a.nonfinite + b.nonfinite,
                       a.pos_inf + b.pos_inf, a.neg_inf + b.neg_inf};
    });
  }

  __device__ __forceinline__ Sums<F> Careful(Float factor, Float center) const {
    Sums<F> total;
    Sums<F> tile;
    elements.template VisitEach<2>(
        [&](Bits bits, uint32_t) {
          if ((bits & F::kMagnitude) >= F::kNonFinite) return;
          const Float value = ToFloat<F>(bits) * factor;
          const Float deviation = value - center;
          tile = Plus<F>(tile, {deviation, deviation * deviation, std::fabs(value)});
        },
        [&] {
          total = Plus(total, tile);
          tile = {};
        });
    return AllReduce(workspace, total,
                     [](const Sums<F>& a, const Sums<F>& b) { return Plus(a, b); });
  }
};

// What a block works on, in shared memory.
struct Assignment {
  Entry entry;
  Route route;
  Summary summary;
  Summary chunk;
  double divisor;
  uint32_t number;  // Of the entry.
  bool last;        // Whether this block was the last of the entry's to finish.
};

// All threads look for the span's entry at once: bisecting would be ten round trips to memory.
__device__ __forceinline__ void Assign(const SummarizeLaunch& launch, uint32_t span,
                                       Assignment& work) {
#pragma unroll 1
  for (uint32_t number = threadIdx.x; number < launch.entries; number += kThreads) {
    const Entry& entry =
        number < SummarizeLaunch::kCarried ? launch.carried[number] : launch.uncarried[number];
    if (span - entry.first_span >= entry.division.spans) continue;
    work.entry = entry;
    work.number = number;
    const Reading& reading = work.entry.task.reading;
    work.divisor = reading.scale.Divisor();
    work.route.Set(reading.view, reading.any_order);
    work.summary = {};
  }
  __syncthreads();
}

// Thread 0 writes the result.
template <class F>
__device__ __forceinline__ void MeasureTiles(uint32_t begin, uint32_t end, const Assignment& work,
                                             Workspace& workspace, Summary& result) {
  const auto thresholds = Thresholds<F>::For(work.divisor, work.entry.task.reading.narrow);
  Passes<F> passes{{work.route, begin, end}, begin, thresholds, workspace};
  const uint32_t count = passes.elements.count();
  const Chunk<F> chunk = MeasureChunk<F>(passes, count);
  if (threadIdx.x != 0) return;
  result = SummaryOf(chunk, begin, count);
  if (chunk.census.nonfinite > 0) return;
  result.abs_argmin = passes.peaks.least_tile;
  result.abs_argmax = passes.peaks.most_tile;
}

// Thread 0 merges the span's chunks into the summary.
__device__ __forceinline__ void MeasureSpan(uint32_t span, Workspace& workspace, Assignment& work) {
  const uint32_t length = work.entry.division.span_tiles;
  const uint32_t first = (span - work.entry.first_span) * length;
  const uint32_t end = Lesser(first + length, work.route.walk.tiles());
#pragma unroll 1
  for (uint32_t tile = first; tile < end; tile += kChunkTiles) {
    WithFormat(work.entry.task.reading.view.dtype, [&](auto format) {
      MeasureTiles<decltype(format)>(tile, Lesser(tile + kChunkTiles, end), work, workspace,
                                     tile == first ? work.summary : work.chunk);
    });
    if (threadIdx.x == 0 && tile != first) work.summary = Merge(work.summary, work.chunk);
  }
}

// Whether this block is the last of its entry's. If so, it has merged them all.
__device__ __forceinline__ bool MergeSpans(const SummarizeLaunch& launch, uint32_t span,
                                           Workspace& workspace, Assignment& work) {
  const uint32_t count = work.entry.division.spans;
  if (count == 1) return true;
  if (threadIdx.x == 0) {
    launch.partials[span] = work.summary;
    __threadfence();  // The partial is out before the count says so,
    work.last = atomicAdd(&launch.finished[work.number], 1) == count - 1;
    __threadfence();  // and the others are read only after it has.
    if (work.last) launch.finished[work.number] = 0;
  }
  __syncthreads();
  if (!work.last) return false;

  const Summary* const spans = launch.partials + work.entry.first_span;
  Summary* const merged = workspace.As<Summary>();
  if (threadIdx.x < count) {
    merged[threadIdx.x] = spans[threadIdx.x];
#pragma unroll 1
    for (uint32_t i = threadIdx.x + kThreads; i < count; i += kThreads) {
      merged[threadIdx.x] = Merge(merged[threadIdx.x], spans[i]);
    }
  }
  __syncthreads();
  ReduceShared<2>(merged, Lesser(count, kThreads),
                  [](const Summary& a, const Summary& b) { return Merge(a, b); });
  if (threadIdx.x == 0) work.summary = merged[0];
  return true;
}

// The row-major index of the first element that is sought, in a chunk's length from `tile` on.
// There is none if the tensor has been changed in the meantime.
template <class F>
__device__ __forceinline__ int64_t Find(const Route& route, uint32_t tile, Sought<F> sought,
                                        Workspace& workspace) {
  constexpr int kWidth = Elements<F>::kWidth;
  const Walk& walk = route.walk;
#pragma unroll 1
  for (const uint32_t end = Lesser(tile + kChunkTiles, walk.tiles()); tile < end; ++tile) {
    uint32_t first = UINT32_MAX;
    Elements<F>(route, tile, tile + 1)
        .template VisitEach<4>(
            [&](typename F::Bits bits, uint32_t place) {
              const typename F::Bits size = bits & F::kMagnitude;
              if (size >= sought.least && size <= sought.most) first = Lesser(first, place);
            },
            [] {});
    first = AllReduce(workspace, first, [](uint32_t a, uint32_t b) { return Lesser(a, b); });
    if (first == UINT32_MAX) continue;
    return walk.order.IndexOf(walk.Position(tile * kTileSlots + first / kWidth, first % kWidth));
  }
  return kNoIndex;
}

// The summary is visible to all threads before, and to thread 0 after.
template <class F>
__device__ __forceinline__ void FindIndices(Workspace& workspace, Assignment& work) {
  ResolveIndices<F>(work.summary, [&](int64_t& index, Sought<F> sought) {
    const int64_t found = Find<F>(work.route, index, sought, workspace);
    if (threadIdx.x == 0) index = found;
  });
}

__device__ __forceinline__ void WriteRow(const SummarizeLaunch& launch, const Assignment& work) {
  using Count = unsigned long long;  // atomicAdd's name for it.
  const Task& task = work.entry.task;
  Row& row = launch.rows[task.row];
  const Summary summary = task.reading.Finish(work.summary, work.divisor);
  if (launch.replayed && row.turn != 0) {
    row.summary = task.replaces ? summary : Concatenate(row.summary, summary);
  } else {
    auto* const turns = reinterpret_cast<Count*>(launch.turns);
    row = {summary, task.role, turns == nullptr ? 0 : atomicAdd(turns, Count{1}) + 1};
  }
  if (launch.progress != nullptr) TellHost(launch.progress, launch.mark);
}

__global__ void __launch_bounds__(kThreads, 2)
    SummarizeKernel(const __grid_constant__ SummarizeLaunch launch) {
  if (launch.only_if_nonfinite != nullptr && !CallsForWeights(launch.only_if_nonfinite)) return;
  __shared__ Workspace workspace;
  if (blockIdx.x >= launch.spans) {
    const Task& task = launch.carried[0].task;
    return MeasureSample(task.reading, launch.samples, blockIdx.x - launch.spans,
                         launch.rows + task.row + 1, workspace);
  }
  __shared__ Uninitialized<Assignment> assignment;
  Assignment& work = *assignment;
#pragma unroll 1
  for (uint32_t span = blockIdx.x; span < launch.spans; span += gridDim.x) {
    Assign(launch, span, work);
    MeasureSpan(span, workspace, work);
    if (MergeSpans(launch, span, workspace, work)) {
      __syncthreads();
      WithFormat(work.entry.task.reading.view.dtype,
                 [&](auto format) { FindIndices<decltype(format)>(workspace, work); });
      if (threadIdx.x == 0) WriteRow(launch, work);
    }
    __syncthreads();  // Before the next assignment.
  }
}

}  // namespace

cudaError_t Launch(const SummarizeLaunch& launch, cudaStream_t stream) {
  // A launch that nearly always has nothing to do starts one wave of blocks, and no more.
  const bool seldom = launch.only_if_nonfinite != nullptr;
  const uint32_t blocks = seldom ? Lesser(launch.spans, kSpansAlone) : launch.spans;
  return LaunchKernel(SummarizeKernel, launch, blocks + launch.samples.count, stream);
}

}  // namespace gradwatch::cuda
