#pragma once

#include <cstdint>
#include <optional>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// Steps or readings in a row, and the last one before them.
struct Streak {
  uint64_t length = 0;
  Point first;
  std::optional<Point> before;

  void Count(bool continues, Point step) {
    if (!continues) *this = {.before = step};
    if (continues && length++ == 0) first = step;
  }
};

}  // namespace gradwatch::daemon
