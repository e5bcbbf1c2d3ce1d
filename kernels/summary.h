// The one record of gradwatch. A chunk, a tensor, a step's micro-batches, a parameter's shards and
// a whole job are all a Summary, combined by the same merge.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "kernels/fingerprint.h"
#include "kernels/host_device.h"

namespace gradwatch {

inline constexpr int64_t kNoIndex = -1;

// An element is near zero when its magnitude, after unscaling, is below this.
inline constexpr double kNearZero = 1e-6;

// Moments are kept as means and a deviation, not as sums of powers, so that every finite input
// gives a finite Summary: the square of 1e200 does not fit a double.
struct Summary {
  int64_t count = 0;
  int64_t nan = 0;
  int64_t pos_inf = 0;
  int64_t neg_inf = 0;
  int64_t zeros = 0;
  int64_t near_zero = 0;  // Zeros included.
  int64_t underflow = 0;  // Not zero as stored, but zero in the narrow format.

  // Over the finite elements; 0 when there are none.
  double mean = 0;
  double abs_mean = 0;
  double std = 0;  // Of the population.
  double min = 0;
  double max = 0;
  double abs_min = 0;

  // Row-major positions; the first one on a tie.
  int64_t abs_argmin = kNoIndex;
  int64_t abs_argmax = kNoIndex;
  int64_t first_nonfinite = kNoIndex;

  uint32_t fingerprint = 0;

  GW_HOST_DEVICE int64_t nonfinite() const { return nan + pos_inf + neg_inf; }
  GW_HOST_DEVICE int64_t finite() const { return count - nonfinite(); }
  GW_HOST_DEVICE double abs_max() const { return Greater(fabs(min), fabs(max)); }
  GW_HOST_DEVICE double rms() const { return Lesser(hypot(mean, std), abs_max()); }
  GW_HOST_DEVICE double norm() const {
    return Lesser(rms() * sqrt(static_cast<double>(finite())), DBL_MAX);
  }

  bool operator==(const Summary&) const = default;
};

namespace summary_internal {

GW_HOST_DEVICE double Blend(double a, double weight_a, double b, double weight_b) {
  return Lesser(Greater(a * weight_a + b * weight_b, Lesser(a, b)), Greater(a, b));
}

GW_HOST_DEVICE double PooledStd(const Summary& a, double weight_a, const Summary& b,
                                double weight_b) {
  const double half_gap = fabs(0.5 * a.mean - 0.5 * b.mean);
  const double largest = Greater(Greater(a.std, b.std), half_gap);
  const double shrink = largest > 0x1p+400 ? 0x1p-600 : largest < 0x1p-400 ? 0x1p+600 : 1;
  const double x = a.std * shrink;
  const double y = b.std * shrink;
  const double gap = half_gap * shrink;
  const double variance = weight_a * x * x + weight_b * y * y + 4 * weight_a * weight_b * gap * gap;
  return Lesser(sqrt(variance) / shrink, DBL_MAX);
}

// Unsigned order puts kNoIndex last.
GW_HOST_DEVICE int64_t Earlier(int64_t a, int64_t b) {
  return static_cast<int64_t>(Lesser(static_cast<uint64_t>(a), static_cast<uint64_t>(b)));
}

GW_HOST_DEVICE int64_t IndexOfLesser(double a, int64_t index_a, double b, int64_t index_b) {
  return a < b ? index_a : b < a ? index_b : Earlier(index_a, index_b);
}

}  // namespace summary_internal

// Joins two disjoint parts of one tensor, both indexed from that tensor's start.
GW_HOST_DEVICE Summary Merge(const Summary& a, const Summary& b) {
  namespace in = summary_internal;
  Summary out = a.finite() > 0 ? a : b;
  if (a.finite() > 0 && b.finite() > 0) {
    const double share = 1 / static_cast<double>(a.finite() + b.finite());
    const double weight_a = static_cast<double>(a.finite()) * share;
    const double weight_b = static_cast<double>(b.finite()) * share;
    out.mean = in::Blend(a.mean, weight_a, b.mean, weight_b);
    out.abs_mean = in::Blend(a.abs_mean, weight_a, b.abs_mean, weight_b);
    out.std = in::PooledStd(a, weight_a, b, weight_b);
    out.min = Lesser(a.min, b.min);
    out.max = Greater(a.max, b.max);
    out.abs_min = Lesser(a.abs_min, b.abs_min);
    out.abs_argmin = in::IndexOfLesser(a.abs_min, a.abs_argmin, b.abs_min, b.abs_argmin);
    out.abs_argmax = in::IndexOfLesser(-a.abs_max(), a.abs_argmax, -b.abs_max(), b.abs_argmax);
  }
  out.count = a.count + b.count;
  out.nan = a.nan + b.nan;
  out.pos_inf = a.pos_inf + b.pos_inf;
  out.neg_inf = a.neg_inf + b.neg_inf;
  out.zeros = a.zeros + b.zeros;
  out.near_zero = a.near_zero + b.near_zero;
  out.underflow = a.underflow + b.underflow;
  out.first_nonfinite = in::Earlier(a.first_nonfinite, b.first_nonfinite);
  out.fingerprint = a.fingerprint + b.fingerprint;
  return out;
}

// The same elements, `offset` places further into a larger tensor.
GW_HOST_DEVICE Summary Shift(Summary summary, int64_t offset) {
  if (summary.abs_argmin != kNoIndex) summary.abs_argmin += offset;
  if (summary.abs_argmax != kNoIndex) summary.abs_argmax += offset;
  if (summary.first_nonfinite != kNoIndex) summary.first_nonfinite += offset;
  summary.fingerprint *= fingerprint::Power(offset);
  return summary;
}

// The Summary of a's elements followed by b's.
GW_HOST_DEVICE Summary Concatenate(const Summary& a, const Summary& b) {
  return Merge(a, Shift(b, a.count));
}

// The values as they were before a loss scale, which is positive, multiplied them.
GW_HOST_DEVICE Summary Unscale(Summary summary, double scale) {
  const auto divide = [scale](double& x) { x = Greater(Lesser(x / scale, DBL_MAX), -DBL_MAX); };
  divide(summary.mean);
  divide(summary.abs_mean);
  divide(summary.std);
  divide(summary.min);
  divide(summary.max);
  divide(summary.abs_min);
  return summary;
}

}  // namespace gradwatch
