#pragma once

#include <string>
#include <vector>

#include "daemon/merge/snapshot.h"

namespace gradwatch::daemon {

// What an attempt's first steps are checked against: the point that it resumed, or claims to.
struct Resumption {
  std::string attempt;
  int64_t step = 0;
  Change change;
  std::string tensor;                           // The first of the weights that differ.
  std::vector<std::vector<double>> rates_then;  // Each reading of the groups' rates at that point.
  std::vector<double> rates_now;
  std::vector<StepRow> before;  // The run's last steps up to the point.
  std::vector<StepRow> after;   // The first that the earlier attempt went on to take.
};

}  // namespace gradwatch::daemon
