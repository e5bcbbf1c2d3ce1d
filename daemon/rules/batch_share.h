#pragma once

#include <algorithm>
#include <cmath>

#include "daemon/merge/step.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {

// A mean over a short batch is noisier, by the root of how short it is.
class BatchShare {
 public:
  // What to multiply this step's excursions by, to compare them with a full batch's.
  double Of(const ClosedStep& step) {
    const auto first = std::ranges::find(
        step.tensors, Kind::kActivation,
        [&](const Observation& seen) { return step.roster->tensors()[seen.tensor].kind; });
    if (first == step.tensors.end() || step.partial || first->summary.count == 0) return 1;
    const auto size = static_cast<double>(first->summary.count);
    sizes_.Add(size);
    return std::sqrt(std::min(size / sizes_.Median(), 1.0));
  }

 private:
  Window sizes_{32};
};

}  // namespace gradwatch::daemon
