// Reads the logs that people already have, as a stream of rows.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/replay/account.h"
#include "daemon/replay/columns.h"
#include "daemon/replay/epochs.h"
#include "daemon/replay/rounded_steps.h"
#include "daemon/replay/source.h"

namespace gradwatch::daemon {

struct LogRow {
  int64_t step = 0;
  bool adversarial_or_rl = false;                    // By the log's names.
  std::array<std::optional<double>, kRoles> values;  // That of kStepRole is unused.
};

using RowSink = std::function<absl::Status(const LogRow&)>;

absl::StatusOr<LogAccount> ReadLog(std::FILE* file, const ColumnChoice& choice,
                                   const RowSink& sink);

// What the readers of the formats share: it turns a line's cells into a row. Lines that follow one
// another with the same step, from several ranks or for several metrics, make one row.
class RowBuilder {
 public:
  using Cells = std::array<std::string_view, kRoles>;

  explicit RowBuilder(const RowSink& sink) : sink_(sink) {}

  // `where` is a line's or an entry's number. The last line of a file may be `incomplete`. A
  // progress bar's drawing replaces the earlier drawings of its step.
  absl::Status Add(const Cells& cells, uint64_t where, bool incomplete, bool is_drawing = false);
  void LeaveOutStepless(const Cells& cells);
  // Some line with a loss has come from this rank.
  void NoteRank(std::string_view rank);
  absl::Status Finish();

  LogAccount account;
  std::vector<std::string> names;  // All names that have numbers, to ask the user about.
  char decimal_mark = '.';
  const char* unit = "line";

 private:
  // How long a column has gone without a value.
  struct Gap {
    int64_t after_step = 0;
    uint64_t lines = 0;
    uint64_t longest = 0;
  };

  // A line whose step is rounded. The lines after it help to tell its step.
  struct Waiting {
    std::array<std::string, kRoles> cells;
    uint64_t where;
    bool incomplete;
  };

  absl::Status AddExact(const Cells& cells, uint64_t where, bool incomplete, bool is_drawing);
  absl::Status AddWaiting();
  absl::StatusOr<LogRow> Parse(const Cells& cells, uint64_t where);
  std::optional<int64_t> StepOf(const Cells& cells);
  bool LooksCut(const Cells& cells) const;
  void AddWithoutMeasure(const Cells& cells);
  void Count(const LogRow& row);
  void Merge(const LogRow& row, bool replaces = false);

  const RowSink& sink_;
  std::optional<LogRow> held_;
  std::string held_step_;  // As it was written.
  // A learning rate or a loss scale on a line of its own, which may come before its step's loss.
  LogRow early_;
  std::string early_step_;
  std::array<Gap, kRoles> gaps_;
  std::array<bool, kRoles> had_exponent_{};
  Epochs epochs_;
  StepSpacing spacing_;
  std::vector<Waiting> waiting_;
  std::vector<RoundedStep> rounded_;  // One for each line in `waiting_`.
  std::set<std::string, std::less<>> ranks_;
  bool plain_steps_ = false;
  // A line with no step may be a footer. It is an error only if rows follow it.
  absl::Status deferred_;
};

// Each returns NotFound, having read nothing, if the file is not in its format.
absl::Status ReadTable(Source& source, const ColumnChoice& choice, RowBuilder& rows);
absl::Status ReadJsonList(Source& source, const ColumnChoice& choice, RowBuilder& rows);
absl::Status ReadJsonSeries(Source& source, const ColumnChoice& choice, RowBuilder& rows);
absl::Status ReadEvents(Source& source, const ColumnChoice& choice, RowBuilder& rows);

// JSON Lines, and text with names before numbers.
absl::Status ReadKeyedLines(Source& source, const ColumnChoice& choice, RowBuilder& rows);

}  // namespace gradwatch::daemon
