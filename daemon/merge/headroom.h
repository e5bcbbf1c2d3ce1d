#pragma once

#include <array>

#include "kernels/format.h"
#include "proto/records.h"

namespace gradwatch::daemon {

// The largest magnitude as it was stored, over the largest that its format can hold.
inline double ShareOfRange(const Observation& observation, double loss_scale) {
  static const std::array<double, std::size(kDTypeNames)> largest = [] {
    std::array<double, std::size(kDTypeNames)> values{};
    for (size_t i = 0; i < values.size(); ++i) values[i] = LargestFinite(static_cast<DType>(i));
    return values;
  }();
  return observation.summary.abs_max() / largest[static_cast<size_t>(observation.dtype)] *
         (observation.scaled ? loss_scale : 1);
}

}  // namespace gradwatch::daemon
