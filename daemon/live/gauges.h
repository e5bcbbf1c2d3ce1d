#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <string>

#include "base/clock.h"
#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// The largest of the values of the last minute or two, so that a scrape cannot miss a single step.
class Peak {
 public:
  static constexpr Seconds kWindow = 60;

  void Add(double value, Seconds now) {
    if (now - since_ >= kWindow) {
      before_ = now - since_ < 2 * kWindow ? current_ : 0;
      current_ = 0;
      since_ = now;
    }
    current_ = std::max(current_, value);
  }

  // With no new values, it stays as it is.
  double value() const { return std::max(before_, current_); }

 private:
  Seconds since_ = -INFINITY;
  double before_ = 0;
  double current_ = 0;
};

// The last finite value of each job-wide quantity.
struct Gauges {
  std::optional<double> step;
  std::optional<double> step_time;
  std::optional<double> loss;
  std::optional<double> grad_norm;
  std::optional<double> loss_scale;
  std::optional<double> learning_rate;
  Peak grad_norm_peak;
  bool overflow = false;                  // In the last step.
  std::map<std::string, double> scalars;  // At most kMaxScalars.

  void ShowScalars(const ClosedStep& closed) {
    for (const auto& [name, value, earlier] : closed.scalars) {
      if (std::isfinite(value) && (scalars.size() < kMaxScalars || scalars.contains(name))) {
        scalars[name] = value;
      }
    }
  }

  void Show(const StepRow& row, Seconds now) {
    step = static_cast<double>(row.step);
    step_time = row.time;
    overflow = row.overflow();
    for (const auto& [gauge, value] : {std::pair{&loss, row.loss},
                                       {&grad_norm, row.grad_norm},
                                       {&loss_scale, row.loss_scale},
                                       {&learning_rate, row.learning_rate}}) {
      if (value && std::isfinite(*value)) *gauge = value;
    }
    if (grad_norm) grad_norm_peak.Add(*grad_norm, now);
  }
};

}  // namespace gradwatch::daemon
