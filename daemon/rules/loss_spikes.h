// The two tests that warn of a high loss.
#pragma once

#include <deque>
#include <optional>

#include "daemon/rules/loss_trend.h"

namespace gradwatch::daemon {

// One loss is far above the range of those before it.
class LossJump {
 public:
  // Before `trend` has been given the loss. `batch` is from BatchShare.
  std::optional<Finding> Check(const LossTrend& trend, Point at, double loss, double batch);

  // Whether the latest jump had begun by this sequence, and was not over by then.
  bool lasted_from(int64_t sequence) const {
    return spike_ && spike_->first.sequence <= sequence && sequence <= last_;
  }

 private:
  std::optional<Finding> spike_;
  int64_t last_ = 0;
  double bar_ = 0;
  double peak_ = 0;
};

// In a quiet run, the level rises by a little, and does not come back.
class LastingRise {
 public:
  std::optional<Finding> Check(const LossTrend& trend);

  int64_t reach() const;

 private:
  struct Block {
    Point first;
    double level;
    double noise;
  };

  void Judge();

  std::deque<Block> blocks_;  // Of kLevelSteps steps each.
  std::optional<Finding> rise_;
  double bar_ = 0;
  size_t lasted_ = 0;  // In blocks.
};

}  // namespace gradwatch::daemon
