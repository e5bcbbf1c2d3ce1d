// What the flight record shows of an incident, as tables for the terminal and the page alike.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "daemon/store/stores.h"

namespace gradwatch::daemon {

struct Table {
  struct Row {
    std::vector<std::string> cells;
    bool marked = false;
  };

  std::string title;
  std::vector<std::string> columns;
  std::vector<Row> rows;
  size_t text_columns = 1;  // The rest are numbers.
};

// Each layer's gradient, in the model's order. The names point into the step's Roster.
std::vector<std::pair<std::string_view, Summary>> LayerGradients(const ClosedStep& step);

// A rank's loss, and the norm of its own gradient, where the record has them.
struct RankValues {
  std::optional<double> loss;
  std::optional<double> own_norm;
  int64_t nonfinite = 0;
};
RankValues ValuesOf(const RankStep& step);

std::vector<Table> EvidenceFor(History& history, const Incident& incident);

}  // namespace gradwatch::daemon
