// The three tests that raise a critical incident for a high loss.
#pragma once

#include <deque>
#include <optional>
#include <utility>

#include "daemon/rules/loss_trend.h"

namespace gradwatch::daemon {

// The loss has left its best level, and stays away. Distances are differences, not ratios, since a
// loss may be near zero or negative.
class Departure {
 public:
  Departure(double margin, double steps) : margin_(margin), steps_(steps) {}

  // After `trend` has been given the step's loss.
  std::optional<Finding> Check(const LossTrend& trend, const StepRow& step);

  // While the loss is away from its best level, it may yet turn out to have diverged.
  bool away() const { return away_.steps > 0; }

  // Whether the last few losses are far above the level, which has not yet followed them.
  bool IsLeaving(const LossTrend& trend) const;

  // The last sound step, should the loss diverge.
  int64_t clean(const LossTrend& trend) const {
    return clean_ ? clean_->sequence : trend.start().sequence - 1;
  }

  // The finding, should the loss diverge.
  Finding Describe(const LossTrend& trend) const;

 private:
  struct Away {
    bool diverged = false;
    int steps = 0;     // Since the last look.
    double worst = 0;  // The largest excess since then.
    double noise = 0;
  };

  double Margin(const LossTrend& trend) const;
  bool Diverged(const LossTrend& trend);

  const double margin_;
  const double steps_;
  // Some ages with their levels, from half the age of the best level on. Each age is a tenth more
  // than the last, so there are few.
  std::deque<std::pair<double, double>> levels_;
  double calm_noise_ = INFINITY;  // When the level was last near its best.
  double floor_ = INFINITY;       // The lowest recent level. It creeps up after a lasting step.
  double excess_ = 0;             // Of the level over its best, at the last step.
  double rate_ = 0;
  std::optional<std::pair<Point, double>> rate_jump_;
  Point left_at_;
  std::optional<Point> clean_;
  Away away_;
};

// The loss is many times what the run began with, so there is no need to wait for its level.
class Runaway {
 public:
  // After `trend` has been given the step's loss.
  bool Check(const LossTrend& trend);

  // The first step of the climb.
  Point first() const { return first_; }

 private:
  double bar_ = 0;
  double highest_ = 0;
  double survived_ = 0;  // The highest loss that the run has come back from.
  int over_ = 0;         // Steps in a row.
  bool was_calm_ = true;
  Point first_;
};

// The run blew up in its first steps, before it had a best level to leave. Its first loss, that of
// weights that no update had touched, is the only mark to go by.
class BadStart {
 public:
  std::optional<Finding> Check(const LossTrend& trend);

  // Whether the loss has been far above its first value, and has not got clear below it.
  bool possible(const LossTrend& trend) const {
    return trend.first() > 0 && peak_ >= 3 * trend.first() && trend.best() >= 0.9 * trend.first();
  }

 private:
  double peak_ = 0;
  double looked_at_ = 0;  // The level at the last look.
  double highest_level_ = 0;
  bool stays_up_ = false;
};

}  // namespace gradwatch::daemon
