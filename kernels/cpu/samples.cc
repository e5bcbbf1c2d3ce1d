#include "kernels/cpu/samples.h"

#include <algorithm>

#include "kernels/update.h"

namespace gradwatch::cpu {
namespace {

// Each bin has totals of its own, so the compiler can give it a vector's lane.
struct Bins {
  float sums[Samples::kBins] = {};
  float squares[Samples::kBins] = {};
  uint32_t nonzero[Samples::kBins] = {};

  template <class ValueAt>
  void Add(int64_t count, ValueAt value_at) {
    for (int64_t bin = 0; bin < count; ++bin) {
      const float value = value_at(bin);
      sums[bin] += value;
      squares[bin] += value * value;
      nonzero[bin] += value != 0 ? 1 : 0;
    }
  }

  SampleSize Size(int64_t count, double divisor) const {
    float apart = 0;
    float together = 0;
    uint32_t all_nonzero = 0;
    for (int64_t bin = 0; bin < count; ++bin) {
      apart += squares[bin];
      together += sums[bin] * sums[bin];
      all_nonzero += nonzero[bin];
    }
    return SampleSize::Of(apart, together, all_nonzero, divisor);
  }
};

template <class F>
SampleSize MeasureSample(const Reading& reading, const Samples& samples, uint32_t sample) {
  const TensorView& view = reading.view;
  const bool adjacent = view.contiguous() && samples.feature_step == 1;
  Bins bins;
  for (int64_t position = 0; position < samples.positions; ++position) {
    for (int64_t feature = 0; feature < samples.features; feature += Samples::kBins) {
      const int64_t count = std::min<int64_t>(samples.features - feature, Samples::kBins);
      const int64_t first = samples.IndexOf(sample, position, feature);
      if (adjacent) {
        bins.Add(count, [&](int64_t bin) { return FloatAt<F>(view.data, first + bin); });
      } else {
        bins.Add(count, [&](int64_t bin) {
          return FloatAt<F>(view.data, view.OffsetOf(first + bin * samples.feature_step));
        });
      }
    }
  }
  return bins.Size(std::min<int64_t>(samples.features, Samples::kBins), reading.scale.Divisor());
}

}  // namespace

void MeasureSamples(const Reading& reading, const Samples& samples, Row* rows) {
  WithFormat(reading.view.dtype, [&]<class F>(F) {
    for (uint32_t sample = 0; sample < samples.count; ++sample) {
      WriteSample(MeasureSample<F>(reading, samples, sample), sample, rows);
    }
  });
}

}  // namespace gradwatch::cpu
