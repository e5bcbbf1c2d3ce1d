#pragma once

#include <cmath>

namespace gradwatch {

// The mean of the values that it is given, but for NaNs. It is NaN if there are no others.
class Mean {
 public:
  void Add(double value) {
    if (std::isnan(value)) return;
    ++count_;
    mean_ = mean_ * (1 - 1 / count_) + value / count_;
  }

  double value() const { return count_ > 0 ? mean_ : NAN; }

 private:
  double mean_ = 0;
  double count_ = 0;
};

}  // namespace gradwatch
