#include "kernels/cpu/summarize.h"

#include <algorithm>

#include "kernels/chunk.h"
#include "kernels/cpu/reader.h"
#include "kernels/cpu/scan.h"
#include "kernels/cpu/threads.h"

namespace gradwatch::cpu {
namespace {

// A thread takes this many chunks at a time. Their boundaries fix the order of the merges.
constexpr int64_t kChunksPerSegment = 32;

// Starting a thread takes about as long as reading 1 MiB. Threads are started for each call,
// because a pool would not survive a fork.
constexpr int64_t kBytesPerThread = int64_t{8} << 20;

struct Segment {
  size_t reading;
  int64_t start;
  Summary summary;
};

int64_t SegmentElements(DType dtype) { return kChunksPerSegment * ChunkElements(dtype); }

// The indices of the result are positions of chunks.
Summary ScanSegment(const Reading& reading, double divisor, Reader& reader, int64_t start) {
  const int64_t chunk = ChunkElements(reading.view.dtype);
  const int64_t end = std::min(reading.view.count, start + SegmentElements(reading.view.dtype));
  Summary summary = ScanChunk(reading, divisor, reader.Read(start), start);
  for (start += chunk; start < end; start += chunk) {
    summary = Merge(summary, ScanChunk(reading, divisor, reader.Read(start), start));
  }
  return summary;
}

void FindIndices(DType dtype, Reader& reader, Summary& summary) {
  WithFormat(dtype, [&]<class F>(F) {
    ResolveIndices<F>(summary, [&](int64_t& index, Sought<F> sought) {
      const Pieces& chunk = reader.Read(index);
      const int64_t found = FindMagnitude(dtype, chunk, sought.least, sought.most);
      // There is none if another thread has changed the tensor.
      index = found < chunk.count ? reader.IndexOf(index + found) : kNoIndex;
    });
  });
}

std::vector<Summary> SummarizeOnThreads(std::span<const Reading> readings, int threads) {
  std::vector<Segment> segments;
  for (size_t i = 0; i < readings.size(); ++i) {
    const TensorView& view = readings[i].view;
    for (int64_t start = 0; start < view.count; start += SegmentElements(view.dtype)) {
      segments.push_back({i, start, {}});
    }
  }

  ForEachOnThreads(segments.size(), threads, [&](size_t i) {
    const Reading& reading = readings[segments[i].reading];
    Reader reader(reading.view, reading.any_order);
    segments[i].summary = ScanSegment(reading, reading.scale.Divisor(), reader, segments[i].start);
  });

  std::vector<Summary> summaries(readings.size());
  for (const Segment& segment : segments) {
    summaries[segment.reading] = Merge(summaries[segment.reading], segment.summary);
  }
  for (size_t i = 0; i < readings.size(); ++i) {
    const Reading& reading = readings[i];
    if (reading.view.count > 0) {
      Reader reader(reading.view, reading.any_order);
      FindIndices(reading.view.dtype, reader, summaries[i]);
    }
    summaries[i] = reading.Finish(summaries[i], reading.scale.Divisor());
  }
  return summaries;
}

}  // namespace

int ThreadsFor(int64_t bytes, int threads) {
  return std::max<int>(std::min<int64_t>(threads, bytes / kBytesPerThread), 1);
}

Summary Summarize(const Reading& reading) {
  const TensorView& view = reading.view;
  const double divisor = reading.scale.Divisor();
  if (view.count == 0) return reading.Finish({}, divisor);
  Reader reader(view, reading.any_order);
  const int64_t length = SegmentElements(view.dtype);
  Summary summary = ScanSegment(reading, divisor, reader, 0);
  for (int64_t start = length; start < view.count; start += length) {
    summary = Merge(summary, ScanSegment(reading, divisor, reader, start));
  }
  FindIndices(view.dtype, reader, summary);
  return reading.Finish(summary, divisor);
}

std::vector<Summary> Summarize(std::span<const Reading> readings, int threads) {
  int64_t bytes = 0;
  for (const Reading& reading : readings) bytes += reading.view.count * SizeOf(reading.view.dtype);
  threads = ThreadsFor(bytes, threads);
  if (threads > 1) return SummarizeOnThreads(readings, threads);
  std::vector<Summary> summaries;
  summaries.reserve(readings.size());
  for (const Reading& reading : readings) summaries.push_back(Summarize(reading));
  return summaries;
}

Histogram CountExponents(const Reading& reading) {
  const TensorView& view = reading.view;
  const double divisor = reading.scale.Divisor();
  Histogram histogram{};
  if (view.count == 0) return histogram;
  Reader reader(view, /*any_order=*/true);
  WithFormat(view.dtype, [&]<class F>(F) {
    for (int64_t start = 0; start < view.count; start += ChunkElements(view.dtype)) {
      for (const Piece& piece : reader.Read(start).list) {
        const auto* data = static_cast<const typename F::Stored*>(piece.data);
        for (int64_t i = 0; i < piece.count; ++i) {
          if (const int bin = BinOf<F>(F::Widen(data[i]), divisor); bin >= 0) ++histogram[bin];
        }
      }
    }
  });
  return histogram;
}

}  // namespace gradwatch::cpu
