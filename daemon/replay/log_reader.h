// Reads the logs that people already have, as a stream of rows.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/replay/columns.h"
#include "daemon/replay/source.h"

namespace gradwatch::daemon {

struct LogRow {
  int64_t step = 0;
  std::array<std::optional<double>, kRoles> values;  // That of kStepRole is unused.
};

// What a reader made of the file, to be told to the user.
struct LogAccount {
  std::string format;
  ColumnChoice columns;  // Empty for a role that has none.
  uint64_t rows = 0;
  uint64_t not_available = 0;  // Cells such as "NA", read as empty.
  bool cut_off = false;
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

  // `where` is a line's or an entry's number. The last line of a file may be `incomplete`.
  absl::Status Add(const Cells& cells, uint64_t where, bool incomplete);
  absl::Status Finish();

  LogAccount account;
  char decimal_mark = '.';
  const char* unit = "line";

 private:
  absl::StatusOr<LogRow> Parse(const Cells& cells, uint64_t where);
  bool LooksCut(const Cells& cells) const;

  const RowSink& sink_;
  std::optional<LogRow> held_;
  std::array<bool, kRoles> had_exponent_{};
  bool plain_steps_ = false;
  uint64_t steps_back_ = 0;
  // A line with no step may be a footer. It is an error only if rows follow it.
  absl::Status deferred_;
};

// Each returns NotFound, having read nothing, if the file is not in its format.
absl::Status ReadTable(Source& source, const ColumnChoice& choice, RowBuilder& rows);
absl::Status ReadJsonDocument(Source& source, const ColumnChoice& choice, RowBuilder& rows);

// JSON Lines, and text with names before numbers.
absl::Status ReadKeyedLines(Source& source, const ColumnChoice& choice, RowBuilder& rows);

}  // namespace gradwatch::daemon
