// What all the tests of the loss need to know about the loss.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>

#include "daemon/incidents/rule.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {

class LossTrend {
 public:
  // The level is the median of this many steps.
  static constexpr int64_t kLevelSteps = 25;

  void Add(Point at, double loss) {
    if (age_++ == 0) {
      start_ = at;
    } else {
      changes_.Add(std::fabs(loss - latest_));
    }
    // Some trainers log 0 before they have a loss.
    if (age_ == 1 || (age_ == 2 && first_ == 0)) first_ = loss;
    latest_ = loss;
    recent_.Add(loss);
    last_few_.Add(loss);
    newest_.Add(loss);
    points_.push_back(at);
    if (std::ssize(points_) > kLevelSteps + 1) points_.pop_front();
    if (age_ <= kStepsForLevel) first_level_ = level();
    if (age_ >= kStepsForLevel) best_ = std::min(best_, level());
  }

  void Inherit(double best) { best_ = std::min(best_, best); }

  int64_t age() const { return age_; }
  bool has_level() const { return age_ >= kStepsForLevel; }
  Point start() const { return start_; }
  double first() const { return first_; }
  double latest() const { return latest_; }
  double level() const { return last_few_.Median(); }
  double best() const { return best_; }
  double noise() const { return changes_.Median(); }

  // How far the loss has come. One huge first value must not set the scale for good.
  double progress() const {
    return std::max(std::min(first_ - best_, 10 * (first_level_ - best_)), 0.0);
  }

  const Window& recent() const { return recent_; }
  const Window& last_few() const { return last_few_; }
  const Window& newest() const { return newest_; }  // These lag less, and are less sure.
  const Window& changes() const { return changes_; }
  // The level's steps, and the one before them.
  const std::deque<Point>& points() const { return points_; }

 private:
  static constexpr size_t kRecentLosses = 128;
  static constexpr int64_t kStepsForLevel = 5;

  Window recent_{kRecentLosses};
  Window changes_{kRecentLosses};  // From step to step: noise, with no trend in it.
  Window last_few_{kLevelSteps};
  Window newest_{kStepsForLevel};
  std::deque<Point> points_;
  int64_t age_ = 0;
  Point start_;
  double first_ = 0;
  double first_level_ = 0;
  double latest_ = 0;
  double best_ = DBL_MAX;
};

}  // namespace gradwatch::daemon
