#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/format.h"
#include "kernels/task.h"

namespace gradwatch {

// Counts of a tensor's finite, non-zero elements by floor(log2 |x|), after unscaling. The first and
// last bins also hold what lies beyond them.
inline constexpr int kHistogramBins = 128;
inline constexpr int kLowestExponent = -80;
using Histogram = std::array<uint64_t, kHistogramBins>;

// A histogram travels in a frame as this many rows, in place of their summaries. Their roles are
// zero, so the ballot passes over them.
inline constexpr int kBinsPerRow = 16;
inline constexpr uint32_t kHistogramRows = kHistogramBins / kBinsPerRow;
static_assert(kBinsPerRow * sizeof(uint64_t) <= sizeof(Summary));

// -1 for an element that is not counted.
template <class F>
GW_HOST_DEVICE int BinOf(typename F::Bits bits, double divisor) {
  const typename F::Bits magnitude = bits & F::kMagnitude;
  if (magnitude == 0 || magnitude >= F::kNonFinite) return -1;
  const int exponent =
      static_cast<int>(Reinterpret<uint64_t>(F::Value(magnitude) / divisor) >> 52) - 1023;
  return Greater(Lesser(exponent - kLowestExponent, kHistogramBins - 1), 0);
}

inline Histogram HistogramIn(const Row* rows) {
  Histogram histogram;
  for (size_t row = 0; row < kHistogramRows; ++row) {
    std::memcpy(&histogram[row * kBinsPerRow], static_cast<const void*>(rows + row),
                kBinsPerRow * sizeof(uint64_t));
  }
  return histogram;
}

}  // namespace gradwatch
