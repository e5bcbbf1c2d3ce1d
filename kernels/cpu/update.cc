// Four arrays stream through here, so memory sets the pace, and the baseline's vectors are enough.
#include "kernels/cpu/update.h"

#include <algorithm>

#include "hwy/highway.h"

namespace gradwatch::cpu {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Sums are kept in floats for this many elements, and in doubles beyond.
constexpr int64_t kUpdateRun = 256;

// A whole run of floats: in place if it can be, and otherwise in `copy`, padded with zeros.
const float* RunOfFloats(const UpdateReading& reading, int part, int64_t start, float* copy) {
  const int64_t count = std::min(kUpdateRun, reading.count - start);
  if (reading.dtypes[part] == DType::kFloat32 && count == kUpdateRun) {
    return static_cast<const float*>(reading.data[part]) + start;
  }
  WithFormat(reading.dtypes[part], [&]<class F>(F) {
    for (int64_t i = 0; i < count; ++i) copy[i] = FloatAt<F>(reading.data[part], start + i);
  });
  std::fill(copy + count, copy + kUpdateRun, 0.0F);
  return copy;
}

}  // namespace

Row MeasureUpdate(const UpdateReading& reading) {
  const hn::ScalableTag<float> d;
  const UpdateFactors factors = UpdateFactors::Of(reading);
  UpdateSums sums;
  float copies[UpdateReading::kParts][kUpdateRun];
  for (int64_t start = 0; start < reading.count; start += kUpdateRun) {
    const float* parts[UpdateReading::kParts];
    for (int part = 0; part < UpdateReading::kParts; ++part) {
      parts[part] = RunOfFloats(reading, part, start, copies[part]);
    }
    auto update = hn::Zero(d);
    auto surprise = hn::Zero(d);
    auto weight = hn::Zero(d);
    for (size_t i = 0; i < kUpdateRun; i += hn::Lanes(d)) {
      const auto load = [&](int part) { return hn::LoadU(d, parts[part] + i); };
      const auto variance = hn::Mul(load(UpdateReading::kVariance), hn::Set(d, factors.variance));
      const auto inverse =
          hn::Div(hn::Set(d, 1.0F), hn::Add(hn::Sqrt(variance), hn::Set(d, factors.epsilon)));
      const auto u = hn::Mul(load(UpdateReading::kMomentum), inverse);
      const auto s = hn::Mul(load(UpdateReading::kGradient), inverse);
      const auto w = load(UpdateReading::kWeight);
      update = hn::MulAdd(u, u, update);
      surprise = hn::MulAdd(s, s, surprise);
      weight = hn::MulAdd(w, w, weight);
    }
    sums.update += hn::GetLane(hn::SumOfLanes(d, update));
    sums.surprise += hn::GetLane(hn::SumOfLanes(d, surprise));
    sums.weight += hn::GetLane(hn::SumOfLanes(d, weight));
  }
  sums.update *= double{factors.momentum} * factors.momentum;
  Row row;
  WriteUpdate(reading, sums, row);
  return row;
}

}  // namespace gradwatch::cpu
