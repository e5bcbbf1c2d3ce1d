#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <vector>

namespace gradwatch::daemon {

// The last few finite values, in order of size. Rules take their baselines from its quantiles,
// which a spike does not move, as it would a mean and a deviation.
class Window {
 public:
  explicit Window(size_t capacity) : capacity_(capacity) {}

  void Add(double value) {
    if (arrived_.size() < capacity_) {
      arrived_.push_back(value);
    } else {
      double& oldest = arrived_[next_++ % capacity_];
      sorted_.erase(std::lower_bound(sorted_.begin(), sorted_.end(), oldest));
      oldest = value;
    }
    sorted_.insert(std::upper_bound(sorted_.begin(), sorted_.end(), value), value);
  }

  size_t size() const { return sorted_.size(); }

  // 0 while it is empty.
  double Quantile(double share) const {
    return sorted_.empty() ? 0 : sorted_[std::min(size() - 1, static_cast<size_t>(share * size()))];
  }
  double Median() const { return Quantile(0.5); }
  double Mean() const {
    return std::reduce(sorted_.begin(), sorted_.end()) / std::max<size_t>(size(), 1);
  }
  // The top of the usual range: all but the two largest of a full window.
  double High() const { return Quantile(0.98); }

 private:
  const size_t capacity_;
  std::vector<double> arrived_;
  std::vector<double> sorted_;
  size_t next_ = 0;
};

}  // namespace gradwatch::daemon
