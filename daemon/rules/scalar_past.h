#pragma once

#include <deque>
#include <optional>

#include "daemon/incidents/incident.h"
#include "daemon/rules/settings.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {

// One scalar's readings that broke no rule, back to when the scalar was last level. The scalar
// counts as level while it would take over 1,280 steps, and over 120 readings, to reach a limit. So
// this class holds at most about 2,600 readings.
class ScalarPast {
 public:
  void Add(Point at, double value, const ScalarLimit& limit);

  // What a jump is measured from.
  std::optional<double> usual() const;
  bool Spans(double value) const;

  // The earliest step that Date can give.
  int64_t reach() const;

  // Sets `first` and `before` for the move that has ended in `value`. Returns the level before it.
  std::optional<double> Date(Point now, double value, Finding& finding) const;

 private:
  struct Value {
    Point at;
    double value;
  };

  size_t Lag() const;
  double LevelAt(size_t i) const;

  std::deque<Value> readings_;
  Window values_{64};
};

}  // namespace gradwatch::daemon
