#include "kernels/cpu/summarize.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "kernels/chunk.h"
#include "kernels/cpu/chunk_reader.h"
#include "kernels/cpu/scan.h"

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
  int64_t end;
  Summary summary;
};

void ScanSegment(const Reading& reading, Segment& segment, ChunkReader& reader) {
  const double divisor = reading.scale.Divisor();
  const int64_t chunk = ChunkElements(reading.view.dtype);
  for (int64_t start = segment.start; start < segment.end; start += chunk) {
    const int64_t count = std::min(chunk, segment.end - start);
    const void* data = reader.Read(reading.view, start, count);
    segment.summary = Merge(segment.summary, ScanChunk(reading, divisor, data, start, count));
  }
}

void FindIndices(const TensorView& view, Summary& summary, ChunkReader& reader) {
  WithFormat(view.dtype, [&]<class F>(F) {
    ResolveIndices<F>(summary, [&](int64_t& index, Sought<F> sought) {
      const int64_t start = index;
      const int64_t count = std::min(ChunkElements(view.dtype), view.count - start);
      const void* data = reader.Read(view, start, count);
      const int64_t found = FindMagnitude(view.dtype, data, count, sought.least, sought.most);
      index = found < count ? start + found : kNoIndex;  // Another thread changed the tensor.
    });
  });
}

}  // namespace

std::vector<Summary> Summarize(std::span<const Reading> readings, int threads) {
  std::vector<Segment> segments;
  segments.reserve(readings.size());
  int64_t bytes = 0;
  for (size_t i = 0; i < readings.size(); ++i) {
    const TensorView& view = readings[i].view;
    const int64_t length = kChunksPerSegment * ChunkElements(view.dtype);
    for (int64_t start = 0; start < view.count; start += length) {
      segments.push_back({i, start, std::min(view.count, start + length), {}});
    }
    bytes += view.count * SizeOf(view.dtype);
  }

  std::atomic<size_t> next = 0;
  const auto work = [&] {
    ChunkReader reader;
    for (size_t i = next++; i < segments.size(); i = next++) {
      ScanSegment(readings[segments[i].reading], segments[i], reader);
    }
  };
  std::vector<std::future<void>> workers;
  for (int64_t i = 1; i < std::min<int64_t>(threads, bytes / kBytesPerThread); ++i) {
    // With both policies, a thread that cannot be started is no error.
    workers.push_back(std::async(std::launch::async | std::launch::deferred, work));
  }
  work();
  for (std::future<void>& worker : workers) worker.get();

  std::vector<Summary> summaries(readings.size());
  for (const Segment& segment : segments) {
    summaries[segment.reading] = Merge(summaries[segment.reading], segment.summary);
  }
  ChunkReader reader;
  for (size_t i = 0; i < readings.size(); ++i) {
    FindIndices(readings[i].view, summaries[i], reader);
    summaries[i] = readings[i].Finish(summaries[i], readings[i].scale.Divisor());
  }
  return summaries;
}

Histogram CountExponents(const Reading& reading) {
  const TensorView& view = reading.view;
  const double divisor = reading.scale.Divisor();
  Histogram histogram{};
  ChunkReader reader;
  WithFormat(view.dtype, [&]<class F>(F) {
    for (int64_t start = 0; start < view.count; start += ChunkElements(view.dtype)) {
      const int64_t count = std::min(ChunkElements(view.dtype), view.count - start);
      const auto* data = static_cast<const typename F::Stored*>(reader.Read(view, start, count));
      for (int64_t i = 0; i < count; ++i) {
        if (const int bin = BinOf<F>(F::Widen(data[i]), divisor); bin >= 0) ++histogram[bin];
      }
    }
  });
  return histogram;
}

}  // namespace gradwatch::cpu
