// What an Adam-like optimizer has just done to a weight, from one pass over its state.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/format.h"
#include "kernels/task.h"

namespace gradwatch {

// Four dense arrays of `count` elements each, in the same order, as they are after the update.
struct UpdateReading {
  enum Part { kWeight, kGradient, kMomentum, kVariance, kParts };

  const void* data[kParts] = {};
  DType dtypes[kParts] = {};
  int64_t count = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  // An optimizer may keep these two numbers on the device, as a scaler does its scale.
  Scale rate;
  Scale steps;
};

// Sums of squares, so the shards of a weight add up. With m and v corrected for their bias:
struct UpdateSums {
  int64_t count = 0;
  double update = 0;    // Of m / (sqrt(v) + epsilon).
  double change = 0;    // Of that times the learning rate.
  double surprise = 0;  // Of g / (sqrt(v) + epsilon).
  double weight = 0;

  GW_HOST_DEVICE void Add(const UpdateSums& other) {
    count += other.count;
    update += other.update;
    change += other.change;
    surprise += other.surprise;
    weight += other.weight;
  }

  double update_rms() const { return std::sqrt(update / static_cast<double>(count)); }
  double surprise_rms() const { return std::sqrt(surprise / static_cast<double>(count)); }
  // The share of its own size by which the weight has moved.
  double relative() const { return change == 0 ? 0 : std::sqrt(change / weight); }

  bool operator==(const UpdateSums&) const = default;
};

// What every element of a reading is worked out with.
struct UpdateFactors {
  float momentum;  // Each undoes a bias.
  float variance;
  float epsilon;

  GW_HOST_DEVICE static UpdateFactors Of(const UpdateReading& reading) {
    const auto steps = static_cast<uint64_t>(Greater(reading.steps.Read(), 1.0));
    // With an epsilon of 0, an element that never had a gradient would be 0/0.
    return {static_cast<float>(1 / (1 - Power(reading.beta1, steps))),
            static_cast<float>(1 / (1 - Power(reading.beta2, steps))),
            Greater(static_cast<float>(reading.epsilon), 1e-30F)};
  }

 private:
  GW_HOST_DEVICE static double Power(double base, uint64_t exponent) {
    double power = 1;
    for (; exponent > 0; exponent /= 2, base *= base) power *= exponent % 2 == 1 ? base : 1;
    return power;
  }
};

// An element of any format, as a float.
template <class F>
GW_HOST_DEVICE float FloatAt(const void* data, int64_t index) {
  const auto bits = F::Widen(static_cast<const typename F::Stored*>(data)[index]);
  if constexpr (F::kDType == DType::kFloat32) {
    return Reinterpret<float>(bits);
  } else if constexpr (F::kDType == DType::kBFloat16) {
    return Reinterpret<float>(uint32_t{bits} << 16);
  } else {
    const typename F::Bits magnitude = bits & F::kMagnitude;
    if (magnitude < F::kNonFinite) return static_cast<float>(F::Value(bits));
    return F::kHasInfinity && magnitude == F::kNonFinite ? INFINITY : NAN;
  }
}

// The sums travel in a frame as one row, in place of its summary. Its role is zero, so the ballot
// passes over it.
GW_HOST_DEVICE void WriteUpdate(const UpdateReading& reading, const UpdateSums& sums, Row& row) {
  const double rate = reading.rate.Read();
  row = {};
  row.summary.count = reading.count;
  row.summary.mean = sums.update;
  row.summary.abs_mean = sums.update * rate * rate;
  row.summary.std = sums.surprise;
  row.summary.max = sums.weight;
}

inline UpdateSums UpdateIn(const Row& row) {
  const Summary& fields = row.summary;
  return {fields.count, fields.mean, fields.abs_mean, fields.std, fields.max};
}

}  // namespace gradwatch
