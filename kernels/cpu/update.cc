#include "kernels/cpu/update.h"

#include <algorithm>

#include "kernels/cpu/summarize.h"
#include "kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/update.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwatch::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Sums are kept in floats for this many elements, and in doubles beyond.
constexpr int64_t kRun = 256;
using Floats = hn::CappedTag<float, 16>;

// A whole run of floats: in place if it can be, and otherwise in `copy`, padded with zeros.
const float* RunOfFloats(const UpdateReading& reading, int part, int64_t start, float* copy) {
  const void* const data = reading.data[part];
  const int64_t count = std::min(kRun, reading.count - start);
  if (count == kRun && reading.dtypes[part] == DType::kFloat32) {
    return static_cast<const float*>(data) + start;
  }
  if (count == kRun && reading.dtypes[part] == DType::kBFloat16) {
    const Floats d;
    const uint16_t* const halves = static_cast<const uint16_t*>(data) + start;
    for (size_t i = 0; i < kRun; i += hn::Lanes(d)) {
      const auto narrow = hn::LoadU(hn::Rebind<uint16_t, Floats>(), halves + i);
      const auto wide = hn::PromoteTo(hn::RebindToUnsigned<Floats>(), narrow);
      hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(wide)), d, copy + i);
    }
    return copy;
  }
  WithFormat(reading.dtypes[part], [&]<class F>(F) {
    for (int64_t i = 0; i < count; ++i) copy[i] = FloatAt<F>(data, start + i);
  });
  std::fill(copy + count, copy + kRun, 0.0F);
  return copy;
}

}  // namespace

// `start` is a multiple of kRun. So is `end`, unless the reading ends there.
UpdateSums SumUpdateFor(const UpdateReading& reading, int64_t start, int64_t end) {
  const Floats d;
  const UpdateFactors factors = UpdateFactors::Of(reading);
  UpdateSums sums;
  float copies[UpdateReading::kParts][kRun];
  for (; start < end; start += kRun) {
    const float* parts[UpdateReading::kParts];
    for (int part = 0; part < UpdateReading::kParts; ++part) {
      parts[part] = RunOfFloats(reading, part, start, copies[part]);
    }
    auto update = hn::Zero(d);
    auto surprise = hn::Zero(d);
    auto weight = hn::Zero(d);
    for (size_t i = 0; i < kRun; i += hn::Lanes(d)) {
      const auto variance =
          hn::Mul(hn::LoadU(d, parts[UpdateReading::kVariance] + i), hn::Set(d, factors.variance));
      const auto inverse =
          hn::Div(hn::Set(d, 1.0F), hn::Add(hn::Sqrt(variance), hn::Set(d, factors.epsilon)));
      const auto u = hn::Mul(hn::LoadU(d, parts[UpdateReading::kMomentum] + i), inverse);
      const auto s = hn::Mul(hn::LoadU(d, parts[UpdateReading::kGradient] + i), inverse);
      const auto w = hn::LoadU(d, parts[UpdateReading::kWeight] + i);
      update = hn::MulAdd(u, u, update);
      surprise = hn::MulAdd(s, s, surprise);
      weight = hn::MulAdd(w, w, weight);
    }
    sums.update += hn::GetLane(hn::SumOfLanes(d, update));
    sums.surprise += hn::GetLane(hn::SumOfLanes(d, surprise));
    sums.weight += hn::GetLane(hn::SumOfLanes(d, weight));
  }
  sums.update *= double{factors.momentum} * factors.momentum;
  return sums;
}

}  // namespace gradwatch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwatch::cpu {

HWY_EXPORT(SumUpdateFor);

std::vector<Row> MeasureUpdates(std::span<const UpdateReading> readings, int threads) {
  // A thread takes this many elements at a time. Their boundaries fix the order of the sums.
  constexpr int64_t kSegmentElements = 256 << 10;
  struct Segment {
    size_t reading;
    int64_t start;
    UpdateSums sums;
  };
  std::vector<Segment> segments;
  int64_t bytes = 0;
  for (size_t i = 0; i < readings.size(); ++i) {
    for (const DType dtype : readings[i].dtypes) bytes += readings[i].count * SizeOf(dtype);
    for (int64_t start = 0; start < readings[i].count; start += kSegmentElements) {
      segments.push_back({i, start, {}});
    }
  }
  ForEachOnThreads(segments.size(), ThreadsFor(bytes, threads), [&](size_t i) {
    Segment& segment = segments[i];
    const UpdateReading& reading = readings[segment.reading];
    const int64_t end = std::min(reading.count, segment.start + kSegmentElements);
    segment.sums = HWY_DYNAMIC_DISPATCH(SumUpdateFor)(reading, segment.start, end);
  });

  std::vector<UpdateSums> sums(readings.size());
  for (const Segment& segment : segments) sums[segment.reading].Add(segment.sums);
  std::vector<Row> rows(readings.size());
  for (size_t i = 0; i < rows.size(); ++i) WriteUpdate(readings[i], sums[i], rows[i]);
  return rows;
}

}  // namespace gradwatch::cpu
#endif
