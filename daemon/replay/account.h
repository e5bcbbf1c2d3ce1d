// What a reader made of a log, to be told to the user.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/replay/columns.h"

namespace gradwatch::daemon {

struct LogAccount {
  std::string format;
  ColumnChoice columns;  // Empty for a role that has none.
  uint64_t rows = 0;
  std::array<bool, kRoles> has_values{};
  // The last step with a value, of a column that stops well before the log does.
  std::array<std::optional<int64_t>, kRoles> stops_at;
  uint64_t not_available = 0;  // Cells such as "NA", read as empty.
  uint64_t blank_end = 0;      // The last rows, whose empty cells are read as NaN.
  uint64_t steps_back = 0;
  std::string later_loss;       // The name that the loss changes to, if it does.
  std::string rounded_step;     // The first step that is written like "1K", if any.
  uint64_t of_other_ranks = 0;  // Lines with another rank's loss for a step that has a row.
  // Lines that are left out:
  uint64_t stepless = 0;     // with a loss or a norm, but no step,
  uint64_t valueless = 0;    // of a table, with a step and no loss or norm,
  uint64_t evaluations = 0;  // labelled as an evaluation's,
  uint64_t repeats = 0;      // with a second, different loss for a step,
  uint64_t misnamed = 0;     // with a loss under another name, such as this one.
  std::string other_name;
  uint64_t misnamed_rows = 0;       // The `misnamed` lines beyond one for each row that was read.
  bool ends_unread_in_nan = false;  // The last loss is not finite, and its line has no step.
  bool by_epoch = false;
  bool adversarial_or_rl = false;
  bool cut_off = false;
};

// A line for the columns, and one for each thing that was guessed or left out.
std::vector<std::string> Describe(const LogAccount& account);

// Why the rows cannot speak for the run. Empty if they can.
std::string WhyNoVerdict(const LogAccount& account);

}  // namespace gradwatch::daemon
