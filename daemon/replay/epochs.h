#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

namespace gradwatch::daemon {

// Numbers steps through the whole run, where a log counts them afresh in each epoch.
class Epochs {
 public:
  // `length` is the epoch's number of steps, if the log says it: "50/500".
  int64_t Number(int64_t step, std::optional<double> epoch, std::optional<int64_t> length) {
    if (!epoch || !std::isfinite(*epoch)) return Within(offset_ + static_cast<double>(step));
    const double passed = std::floor(*epoch) - epoch_.value_or(std::floor(*epoch));
    wraps_ |= passed > 0 && step <= last_ && *epoch == std::floor(*epoch);
    if (wraps_ && passed > 0) {
      // An epoch that counts from 0 ends one stride after its last row.
      const int64_t seen = last_ + (step == 0 ? std::max<int64_t>(stride_, 1) : 0);
      length_ = static_cast<double>(last_length_ >= last_ ? last_length_ : seen);
    }
    if (wraps_) offset_ += passed * length_;
    if (passed == 0 && step > last_) stride_ = step - last_;
    epoch_ = std::floor(*epoch);
    last_ = step;
    last_length_ = length.value_or(-1);
    return Within(offset_ + static_cast<double>(step));
  }

  bool wraps() const { return wraps_; }

 private:
  static int64_t Within(double step) {
    return static_cast<int64_t>(std::fmax(std::fmin(step, 0x1p53), -0x1p53));
  }

  bool wraps_ = false;
  std::optional<double> epoch_;
  int64_t last_ = 0;
  int64_t last_length_ = -1;
  int64_t stride_ = 0;
  double length_ = 0;
  double offset_ = 0;
};

}  // namespace gradwatch::daemon
