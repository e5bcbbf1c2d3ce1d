#include "daemon/replay/log_reader.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kMaxWaiting = 1 << 14;
constexpr size_t kLongestWaitingCell = 512;  // No number is as long.
constexpr size_t kMaxRanks = 1 << 16;

bool HasExponent(std::string_view number) {
  return number.find_first_of("eE") != std::string_view::npos;
}

std::string Excerpt(std::string_view cell) { return "'" + std::string(cell.substr(0, 40)) + "'"; }

}  // namespace

absl::StatusOr<LogAccount> ReadLog(std::FILE* file, const ColumnChoice& choice,
                                   const RowSink& sink) {
  Source source(file);
  GW_RETURN_IF_ERROR(source.status());
  if (source.head().find_first_not_of(" \t\r\n") == std::string_view::npos)
    return absl::InvalidArgumentError("it is empty");
  RowBuilder rows(sink);
  absl::Status status;
  for (const auto read : {ReadEvents, ReadJsonList, ReadJsonSeries, ReadTable, ReadKeyedLines}) {
    status = read(source, choice, rows);
    if (!absl::IsNotFound(status)) break;
  }
  GW_RETURN_IF_ERROR(source.status());
  GW_RETURN_IF_ERROR(status);
  GW_RETURN_IF_ERROR(rows.Finish());
  return rows.account;
}

absl::StatusOr<LogRow> RowBuilder::Parse(const Cells& cells, uint64_t where) {
  LogRow row{.adversarial_or_rl = account.adversarial_or_rl};
  for (size_t role = kLossRole; role < kEpochRole; ++role) {
    if (IsMissing(cells[role])) {
      account.not_available += cells[role].empty() ? 0 : 1;
      continue;
    }
    row.values[role] = ParseNumber(cells[role], decimal_mark);
    const bool needed = role == kLossRole || role == kNormRole;
    if (needed && (!row.values[role] || (role == kNormRole && *row.values[role] < 0 &&
                                         std::isfinite(*row.values[role])))) {
      return absl::InvalidArgumentError(
          absl::StrCat(unit, " ", where, ": ", Excerpt(cells[role]), " in ",
                       Excerpt(account.columns[role]), " is not a ", std::string(kRoleNames[role]),
                       decimal_mark == ',' ? " with a decimal comma, as the others are" : ""));
    }
  }
  return row;
}

// Cut before its exponent, 2.5e-05 would read as 2.5.
bool RowBuilder::LooksCut(const Cells& cells) const {
  for (const size_t role : {kLossRole, kNormRole}) {
    const std::optional<double> value = ParseNumber(cells[role], decimal_mark);
    if (had_exponent_[role] && value && std::isfinite(*value) && !HasExponent(cells[role]))
      return true;
  }
  return false;
}

std::optional<int64_t> RowBuilder::StepOf(const Cells& cells) {
  if (account.columns[kStepRole].empty()) return held_ ? held_->step + 1 : 0;
  std::string_view cell = cells[kStepRole];
  // StyleGAN counts thousands of images, with a fraction.
  if (account.columns[kStepRole].find("kimg") != std::string::npos) {
    cell = cell.substr(0, cell.find('.'));
  }
  // After a step that was written with no fraction, "1.000" is a thousand.
  const bool has_point = cell.find('.') != std::string_view::npos;
  const char mark = !plain_steps_ ? decimal_mark : has_point ? ',' : '.';
  const std::optional<int64_t> step = ParseStep(cell, mark);
  plain_steps_ |= step && cell.find_first_of(".,") == std::string_view::npos;
  if (step) spacing_.Note(*step);
  if (!step || account.columns[kEpochRole].empty()) return step;

  const std::string_view epoch = cells[kEpochRole];
  const size_t slash = cell.find('/');
  const int64_t number = epochs_.Number(
      *step, ParseNumber(epoch.substr(0, epoch.find('/')), decimal_mark),
      slash == std::string_view::npos ? std::nullopt : ParseStep(cell.substr(slash + 1), mark));
  account.by_epoch = epochs_.wraps();
  return number;
}

void RowBuilder::AddWithoutMeasure(const Cells& cells) {
  if (cells[kStepRole].empty()) return;
  if (cells[kStepRole] != held_step_ && ParseStep(cells[kStepRole], decimal_mark)) {
    for (Gap& gap : gaps_) ++gap.lines;
  }
  if (cells[kScaleRole].empty() && cells[kRateRole].empty()) return;
  if (cells[kStepRole] != early_step_) early_ = {};
  early_step_ = cells[kStepRole];
  for (const size_t role : {kScaleRole, kRateRole}) {
    if (!early_.values[role]) early_.values[role] = ParseNumber(cells[role], decimal_mark);
  }
  if (held_ && early_step_ == held_step_) Merge(early_);
}

void RowBuilder::Count(const LogRow& row) {
  for (size_t role = kLossRole; role < kEpochRole; ++role) {
    Gap& gap = gaps_[role];
    account.has_values[role] |= row.values[role].has_value();
    if (row.values[role]) {
      gap = {row.step, 0, std::max(gap.longest, gap.lines)};
    } else if (row.step != gap.after_step) {
      ++gap.lines;
    }
  }
}

// A value that is not finite always stands. Otherwise the first value of the step stands, unless
// `replaces` is set.
void RowBuilder::Merge(const LogRow& row, bool replaces) {
  for (size_t role = kLossRole; role < kEpochRole; ++role) {
    const std::optional<double>& value = row.values[role];
    std::optional<double>& held = held_->values[role];
    if (!value) continue;
    account.has_values[role] = true;
    if (!held || !std::isfinite(*value) || (replaces && std::isfinite(*held))) {
      held = value;
    } else if (role == kLossRole && *value != *held && !replaces) {
      ++account.repeats;
    }
  }
}

void RowBuilder::NoteRank(std::string_view rank) {
  if (ranks_.size() < kMaxRanks && !ranks_.contains(rank)) ranks_.emplace(rank.substr(0, 20));
}

void RowBuilder::LeaveOutStepless(const Cells& cells) {
  ++account.stepless;
  account.ends_unread_in_nan =
      !std::isfinite(ParseNumber(cells[kLossRole], decimal_mark).value_or(0));
}

absl::Status RowBuilder::Add(const Cells& cells, uint64_t where, bool incomplete, bool is_drawing) {
  if (cells[kLossRole].empty() && cells[kNormRole].empty()) {
    AddWithoutMeasure(cells);
    return absl::OkStatus();
  }
  account.ends_unread_in_nan &= cells[kLossRole].empty();
  const std::optional<RoundedStep> rounded = ParseRoundedStep(cells[kStepRole]);
  if (!waiting_.empty() &&
      (!rounded || rounded->value < rounded_.back().value || waiting_.size() == kMaxWaiting)) {
    GW_RETURN_IF_ERROR(AddWaiting());
  }
  if (!rounded) return AddExact(cells, where, incomplete, is_drawing);
  if (account.rounded_step.empty()) account.rounded_step = cells[kStepRole].substr(0, 40);
  rounded_.push_back(*rounded);
  waiting_.push_back({{}, where, incomplete});
  for (size_t role = 0; role < kRoles; ++role) {
    waiting_.back().cells[role] = cells[role].substr(0, kLongestWaitingCell);
  }
  return absl::OkStatus();
}

absl::Status RowBuilder::AddWaiting() {
  const std::vector<int64_t> steps = spacing_.StepsOf(std::exchange(rounded_, {}));
  std::vector<Waiting> lines = std::exchange(waiting_, {});
  for (size_t i = 0; i < lines.size(); ++i) {
    lines[i].cells[kStepRole] = std::to_string(steps[i]);
    Cells cells;
    std::ranges::copy(lines[i].cells, cells.begin());
    GW_RETURN_IF_ERROR(AddExact(cells, lines[i].where, lines[i].incomplete, /*is_drawing=*/false));
  }
  return absl::OkStatus();
}

absl::Status RowBuilder::AddExact(const Cells& cells, uint64_t where, bool incomplete,
                                  bool is_drawing) {
  const std::optional<int64_t> step = StepOf(cells);
  absl::StatusOr<LogRow> row = Parse(cells, where);
  if (incomplete && (!row.ok() || !step || LooksCut(cells) || (held_ && *step < held_->step))) {
    account.cut_off = true;
    return absl::OkStatus();
  }
  if (!step) {
    LeaveOutStepless(cells);
    deferred_.Update(absl::InvalidArgumentError(
        absl::StrCat(unit, " ", where, ": ", Excerpt(cells[kStepRole]), " in ",
                     Excerpt(account.columns[kStepRole]), " is not a step")));
    return absl::OkStatus();
  }
  GW_RETURN_IF_ERROR(deferred_);
  GW_RETURN_IF_ERROR(row.status());
  row->step = *step;
  Count(*row);
  if (!row->values[kLossRole] && !row->values[kNormRole]) return absl::OkStatus();
  for (const size_t role : {kLossRole, kNormRole}) had_exponent_[role] = HasExponent(cells[role]);

  if (held_ && held_->step == *step) {
    Merge(*row, is_drawing);
    return absl::OkStatus();
  }
  // A restart goes back now and then; a file that is sorted some other way does all the time.
  if (held_ && *step < held_->step && ++account.steps_back > 2 + account.rows / 5) {
    return absl::InvalidArgumentError(absl::StrCat(
        unit, " ", where, ": the rows are not in order of ", Excerpt(account.columns[kStepRole]),
        "; sort them, or give --epoch if steps start again in each epoch, or --step none"));
  }
  if (held_) GW_RETURN_IF_ERROR(sink_(*held_));
  held_ = *row;
  held_step_ = cells[kStepRole];
  if (held_step_ == early_step_) Merge(early_);
  ++account.rows;
  return absl::OkStatus();
}

absl::Status RowBuilder::Finish() {
  GW_RETURN_IF_ERROR(AddWaiting());
  account.ends_unread_in_nan &= held_ && std::isfinite(held_->values[kLossRole].value_or(0));
  if (ranks_.size() > 1) {
    account.of_other_ranks = std::min(account.repeats, account.rows * (ranks_.size() - 1));
    account.repeats -= account.of_other_ranks;
  }
  for (const size_t role : {kLossRole, kNormRole}) {
    const Gap& gap = gaps_[role];
    if (account.has_values[role] && gap.lines > 2 + 3 * gap.longest) {
      account.stops_at[role] = gap.after_step;
    }
  }
  if (held_) return sink_(*held_);
  GW_RETURN_IF_ERROR(deferred_);
  if (account.stepless > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("no line has both ", Excerpt(account.columns[kStepRole]), " and ",
                     Excerpt(account.columns[kLossRole]), "; give --step none to count the rows"));
  }
  return AskForLoss(names);
}

}  // namespace gradwatch::daemon
