// Tables with a header: CSV and its relatives, below any title rows.
#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/replay/log_reader.h"
#include "daemon/replay/numbers.h"
#include "daemon/replay/pairs.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxTitleLines = 100;
constexpr size_t kMaxBlankRows = 1 << 20;

// A space stands for any run of blanks. Returns false if the line ends inside quotes.
bool Split(std::string_view line, char separator, std::vector<std::string_view>& cells) {
  cells.clear();
  bool quoted = false;
  size_t start = 0;
  for (size_t i = 0; i <= line.size(); ++i) {
    if (i < line.size() && line[i] == '"') {
      // Elsewhere than at a cell's start, a quote is an inch mark.
      quoted = !quoted &&
               (line[i - (i > 0 ? 1 : 0)] == '"' || Trimmed(line.substr(start, i - start)).empty());
    } else if (i == line.size() || (!quoted && line[i] == separator)) {
      if (separator != ' ' || i > start) cells.push_back(Trimmed(line.substr(start, i - start)));
      start = i + 1;
    }
  }
  return !quoted;
}

bool IsNumber(std::string_view cell) { return ParseNumber(cell, '.') || ParseNumber(cell, ','); }

struct Header {
  size_t line = 0;
  char separator = ',';
  std::vector<std::string> names;
  int score = 0;
};

// A header has no number or "name=1" of its own, and has numbers below. It names a loss or a norm,
// or, less surely, only a step or an epoch.
int Score(const std::vector<std::string_view>& lines, size_t line, char separator,
          const ColumnChoice& choice) {
  std::vector<std::string_view> names;
  Split(lines[line], separator, names);
  std::array<std::vector<size_t>, kRoles> fitting;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i].starts_with('{') || (IsNumber(names[i]) && names[i] != "0")) return 0;
    for (const size_t role : {kStepRole, kLossRole, kNormRole, kEpochRole}) {
      if (Fit(names[i], role, choice) > 0 || Fit(names[i], role, {}) > 0)
        fitting[role == kEpochRole ? kStepRole : role].push_back(i);
    }
  }
  if (std::ranges::all_of(fitting, [](const auto& columns) { return columns.empty(); })) return 0;
  std::array<bool, kRoles> has_numbers{};
  std::vector<std::string_view> cells;
  for (size_t below = line + 1; below < std::min(lines.size(), line + 1 + kMaxTitleLines);
       ++below) {
    Split(lines[below], separator, cells);
    if (separator == ' ' && cells.size() != names.size()) continue;
    for (size_t role = 0; role < kRoles; ++role) {
      for (const size_t i : fitting[role])
        has_numbers[role] |= i < cells.size() && IsNumber(cells[i]);
    }
  }
  const bool alone = names.size() == 1 || separator == ' ';  // Prose may look like such a header.
  if (alone && (line > 0 && !has_numbers[kStepRole])) return 0;
  if (!has_numbers[kLossRole] && !has_numbers[kNormRole]) {
    return has_numbers[kStepRole] && !alone ? 1 : 0;
  }
  return static_cast<int>(std::count(has_numbers.begin(), has_numbers.end(), true)) * 2 +
         (alone ? 0 : 1);
}

Header FindHeader(const std::vector<std::string_view>& lines, const ColumnChoice& choice) {
  Header best;
  for (size_t line = 0; line < std::min(lines.size(), kMaxTitleLines); ++line) {
    for (const char separator : {',', ';', '\t', '|', ' '}) {
      if (const int score = Score(lines, line, separator, choice); score > best.score)
        best = {line, separator, {}, score};
    }
  }
  std::vector<std::string_view> names;
  if (best.score > 0) Split(lines[best.line], best.separator, names);
  best.names.assign(names.begin(), names.end());
  return best;
}

// How many lines of the sample have a number in each column.
std::vector<size_t> CountNumbers(const std::vector<std::string_view>& lines, const Header& header) {
  std::vector<size_t> counts(header.names.size());
  std::vector<std::string_view> cells;
  for (size_t line = header.line + 1; line < lines.size(); ++line) {
    Split(lines[line], header.separator, cells);
    for (size_t i = 0; i < std::min(cells.size(), counts.size()); ++i) {
      counts[i] += IsNumber(cells[i]) ? 1 : 0;
    }
  }
  return counts;
}

// A start-up line may look like a header, but then the lines below it name their own losses.
bool IsProse(const std::vector<std::string_view>& lines, const Header& header, size_t rows,
             const ColumnChoice& choice) {
  PairFinder finder;
  std::vector<std::string_view> cells;
  size_t keyed = 0;
  for (size_t line = header.line + 1; line < lines.size(); ++line) {
    Split(lines[line], header.separator, cells);
    if (cells.size() == header.names.size() && std::ranges::count_if(cells, IsNumber) > 1) continue;
    const auto is_loss = [&](const Pair& pair) { return Fit(pair.key, kLossRole, choice) > 0; };
    keyed += std::ranges::any_of(finder.InLine(lines[line]), is_loss) ? 1 : 0;
  }
  return keyed >= rows;
}

// With no step, whole epochs that rise from row to row will do.
bool CountsRows(const std::vector<std::string_view>& lines, const Header& header, size_t column) {
  std::vector<std::string_view> cells;
  std::optional<double> last;
  for (size_t line = header.line + 1; line < lines.size(); ++line) {
    Split(lines[line], header.separator, cells);
    const auto epoch = column < cells.size() ? ParseNumber(cells[column], '.') : std::nullopt;
    if (!epoch) continue;
    if (epoch <= last || *epoch != std::floor(*epoch)) return false;
    last = epoch;
  }
  return last.has_value();
}

// A column such as "split", which says "train" in some rows and "val" in others.
std::optional<size_t> FindLabels(const std::vector<std::string_view>& lines, const Header& header) {
  std::vector<std::string_view> cells;
  for (size_t line = header.line + 1; line < lines.size(); ++line) {
    Split(lines[line], header.separator, cells);
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::string label = absl::AsciiStrToLower(std::string(cells[i]));
      if (label == "train" || label == "training") return i;
    }
  }
  return std::nullopt;
}

// pandas writes NaN as an empty cell. So rows at the end of a table that lack only their loss and
// norm are NaN, unless such rows came earlier too, when the loss is logged less often.
class BlankEnd {
 public:
  BlankEnd(const std::vector<std::string>& names, const ColumnPositions& columns)
      : filled_(names.size()) {
    for (size_t i = 0; i < names.size(); ++i) {
      const bool measures = Fit(names[i], kLossRole, {}) > 0 || Fit(names[i], kNormRole, {}) > 0;
      if (measures || i == columns[kLossRole] || i == columns[kNormRole]) measured_.push_back(i);
    }
  }

  void Add(const std::vector<std::string_view>& cells, const RowBuilder::Cells& chosen) {
    const auto has = [&](size_t i) { return i < cells.size() && !cells[i].empty(); };
    if (!chosen[kLossRole].empty() || !chosen[kNormRole].empty()) {
      longest_gap_ = std::max(longest_gap_, rows_.size());
      rows_.clear();
      for (size_t i = 0; i < filled_.size(); ++i) filled_[i] = has(i);
      for (const size_t i : measured_) filled_[i] = false;
      begun_ = !chosen[kLossRole].empty();
      return;
    }
    bool alike = begun_ && IsNumber(chosen[kStepRole]) && rows_.size() < kMaxBlankRows;
    for (size_t i = 0; alike && i < filled_.size(); ++i) alike = filled_[i] == has(i);
    if (alike) rows_.emplace_back(chosen[kStepRole], chosen[kEpochRole]);
  }

  absl::Status Finish(uint64_t line, RowBuilder& rows) const {
    if (rows_.size() < std::max<size_t>(3, 3 * longest_gap_)) return absl::OkStatus();
    rows.account.blank_end = rows_.size();
    rows.account.valueless -= rows_.size();
    for (const auto& [step, epoch] : rows_) {
      RowBuilder::Cells cells{step, "nan", rows.account.has_values[kNormRole] ? "nan" : ""};
      cells[kEpochRole] = epoch;
      GW_RETURN_IF_ERROR(rows.Add(cells, line, false));
    }
    return absl::OkStatus();
  }

 private:
  std::vector<size_t> measured_;
  std::vector<bool> filled_;  // The other cells of the last row that had a loss.
  bool begun_ = false;
  std::vector<std::pair<std::string, std::string>> rows_;  // Each one's step and epoch.
  size_t longest_gap_ = 0;
};

// The decimal mark of the first value that shows a mark. If no value does, a comma in a value is
// taken for a decimal mark, since no tool writes a loss of a thousand or more with no fraction and
// a group mark.
char FindDecimalMark(const std::vector<std::string_view>& lines, const Header& header,
                     const ColumnPositions& columns) {
  bool has_comma = false;
  std::vector<std::string_view> cells;
  for (size_t line = header.line + 1; line < lines.size(); ++line) {
    Split(lines[line], header.separator, cells);
    for (const size_t role : {kLossRole, kNormRole, kRateRole}) {
      if (!columns[role] || *columns[role] >= cells.size()) continue;
      const std::string_view cell = cells[*columns[role]];
      if (const std::optional<char> mark = DecimalMarkOf(cell)) return *mark;
      has_comma |= cell.find(',') != std::string_view::npos;
    }
  }
  return has_comma ? ',' : '.';
}

}  // namespace

absl::Status ReadTable(Source& source, const ColumnChoice& choice, RowBuilder& rows) {
  const std::vector<std::string_view> sample = FirstLines(source.head());
  const Header header = FindHeader(sample, choice);
  if (header.score == 0) return absl::NotFoundError("no header");
  const std::vector<size_t> numbers = CountNumbers(sample, header);
  if (IsProse(sample, header, std::ranges::max(numbers), choice)) {
    return absl::NotFoundError("no table");
  }
  std::vector<std::string> filled = header.names;
  // One number in a long table is a summary.
  const size_t too_few = std::ranges::max(numbers) > 3 ? 1 : 0;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (numbers[i] <= too_few) filled[i].clear();
  }
  rows.names = filled;
  // An empty column is only taken if no other fits, and is then reported as empty.
  absl::StatusOr<ColumnPositions> columns = ChooseColumns(filled, choice);
  const absl::StatusOr<ColumnPositions> by_name = ChooseColumns(header.names, choice);
  if (!columns.ok()) columns = by_name;
  GW_RETURN_IF_ERROR(columns.status());
  for (size_t role = 0; by_name.ok() && role < kRoles; ++role) {
    if (!(*columns)[role]) (*columns)[role] = (*by_name)[role];
  }
  if (auto& epoch = (*columns)[kEpochRole]; !(*columns)[kStepRole] && choice[kStepRole].empty() &&
                                            epoch && CountsRows(sample, header, *epoch)) {
    std::swap((*columns)[kStepRole], epoch);
  }
  rows.decimal_mark = FindDecimalMark(sample, header, *columns);
  rows.account.format = rows.decimal_mark == ',' ? "a table with decimal commas" : "a table";
  for (size_t role = 0; role < kRoles; ++role) {
    if ((*columns)[role]) rows.account.columns[role] = header.names[*(*columns)[role]];
  }

  rows.account.adversarial_or_rl = LooksAdversarialOrRl(filled, rows.account.columns[kLossRole]);

  const std::optional<size_t> labels = FindLabels(sample, header);
  const size_t ranks = std::ranges::find(header.names, "rank") - header.names.begin();
  BlankEnd blank_end(header.names, *columns);
  std::vector<std::string_view> cells;
  std::string joined;  // The lines of a row with a line break inside quotes.
  while (std::optional<std::string_view> line = source.NextLine()) {
    if (source.line_number() <= header.line + 1) continue;
    if (joined.empty() && (line->starts_with("# ") || *line == "#")) continue;
    if (!joined.empty()) line = joined.append(" ").append(*line);
    if (!Split(*line, header.separator, cells) && !source.unterminated()) {
      if (joined.empty()) joined = *line;
      if (joined.size() <= Source::kMaxLineBytes) continue;
      break;
    }
    while (cells.size() > header.names.size() && cells.back().empty()) cells.pop_back();
    if (cells.size() > header.names.size() && IsNumber(cells.back())) {
      return absl::InvalidArgumentError(absl::StrCat(
          "line ", source.line_number(), " has ", cells.size(), " cells and the header ",
          header.names.size(),
          header.separator == ',' ? "; decimal commas need quotes, or another separator" : ""));
    }
    RowBuilder::Cells chosen;
    bool is_header = true;  // Logs that were appended to repeat the header.
    for (size_t role = 0; role < kRoles; ++role) {
      if ((*columns)[role] && *(*columns)[role] < cells.size())
        chosen[role] = cells[*(*columns)[role]];
      is_header &= chosen[role] == rows.account.columns[role] ||
                   (!chosen[role].empty() &&
                    chosen[role].find_first_not_of("-:=") == std::string_view::npos &&
                    chosen[role].size() > 2);
    }
    if (source.unterminated() && cells.size() < header.names.size()) {
      rows.account.cut_off = true;
    } else if (labels && *labels < cells.size() && IsEvaluationLabel(cells[*labels])) {
      ++rows.account.evaluations;
    } else if (!is_header) {
      const bool valueless = chosen[kLossRole].empty() && chosen[kNormRole].empty();
      rows.account.valueless += valueless && std::ranges::any_of(cells, IsNumber) ? 1 : 0;
      if (ranks < std::min(cells.size(), header.names.size())) rows.NoteRank(cells[ranks]);
      blank_end.Add(cells, chosen);
      GW_RETURN_IF_ERROR(rows.Add(chosen, source.line_number(), source.unterminated()));
    }
    joined.clear();
  }
  if (joined.empty()) return blank_end.Finish(source.line_number(), rows);
  return absl::InvalidArgumentError(
      absl::StrCat("a quote that opens before line ", source.line_number(), " is never closed"));
}

}  // namespace gradwatch::daemon
