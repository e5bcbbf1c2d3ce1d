#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace gradwatch::daemon {

// Numbers steps through the whole run, where a log counts them afresh in each epoch.
class Epochs {
 public:
  // `length` is the epoch's number of steps, if the log says it: "50/500".
  int64_t Number(int64_t step, std::optional<double> epoch, std::optional<int64_t> length) {
    double passed = 0;
    if (epoch && std::fabs(*epoch) < 0x1p53) {
      // A log may first name an epoch when that epoch is over.
      passed = epoch_ ? std::floor(*epoch) - *epoch_ : first_ ? 1 : 0;
      wraps_ |= passed > 0 && *epoch == std::floor(*epoch) && StartsAgain(step);
      epoch_ = std::floor(*epoch);
    }
    if (wraps_ && passed > 0) {
      // An epoch that counts from 0 ends one stride after its last row.
      const int64_t seen = last_ + (step == 0 ? std::max<int64_t>(stride_, 1) : 0);
      length_ = static_cast<double>(last_length_ >= last_ ? last_length_ : seen);
    }
    if (wraps_) offset_ += passed * length_;
    if (passed == 0 && first_ && step > last_) stride_ = std::max(stride_, step - last_);
    if (passed != 0 || !first_) first_ = step;
    last_ = step;
    last_length_ = length.value_or(-1);
    return static_cast<int64_t>(std::clamp(offset_ + static_cast<double>(step), -0x1p53, 0x1p53));
  }

  bool wraps() const { return wraps_; }

 private:
  // A step that goes back less far is a restart from a checkpoint.
  bool StartsAgain(int64_t step) const {
    if (!epoch_ && step == last_) return false;  // The same step, in a row that names its epoch.
    return step <= *first_ || (step < last_ && step <= *first_ + stride_);
  }

  bool wraps_ = false;
  std::optional<double> epoch_;
  std::optional<int64_t> first_;  // The first step of this epoch.
  int64_t last_ = 0;
  int64_t last_length_ = -1;
  int64_t stride_ = 0;
  double length_ = 0;
  double offset_ = 0;
};

}  // namespace gradwatch::daemon
