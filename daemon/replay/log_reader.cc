#include "daemon/replay/log_reader.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

bool HasExponent(std::string_view number) {
  return number.find_first_of("eE") != std::string_view::npos;
}

std::string Quoted(std::string_view cell) { return "'" + std::string(cell.substr(0, 40)) + "'"; }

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
          absl::StrCat(unit, " ", where, ": ", Quoted(cells[role]), " in ",
                       Quoted(account.columns[role]), " is not a ", std::string(kRoleNames[role]),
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
  if (!step || account.columns[kEpochRole].empty()) return step;

  const std::string_view epoch = cells[kEpochRole];
  const size_t slash = cell.find('/');
  const int64_t number = epochs_.Number(
      *step, ParseNumber(epoch.substr(0, epoch.find('/')), decimal_mark),
      slash == std::string_view::npos ? std::nullopt : ParseStep(cell.substr(slash + 1), mark));
  account.by_epoch = epochs_.wraps();
  return number;
}

absl::Status RowBuilder::Add(const Cells& cells, uint64_t where, bool incomplete) {
  if (cells[kLossRole].empty() && cells[kNormRole].empty()) return absl::OkStatus();
  const std::optional<int64_t> step = StepOf(cells);
  absl::StatusOr<LogRow> row = Parse(cells, where);
  if (incomplete && (!row.ok() || !step || LooksCut(cells) || (held_ && *step < held_->step))) {
    account.cut_off = true;
    return absl::OkStatus();
  }
  if (!step) {
    deferred_.Update(absl::InvalidArgumentError(
        absl::StrCat(unit, " ", where, ": ", Quoted(cells[kStepRole]), " in ",
                     Quoted(account.columns[kStepRole]), " is not a step")));
    return absl::OkStatus();
  }
  GW_RETURN_IF_ERROR(deferred_);
  GW_RETURN_IF_ERROR(row.status());
  if (!row->values[kLossRole] && !row->values[kNormRole]) return absl::OkStatus();
  row->step = *step;
  for (size_t role = 0; role < kRoles; ++role) account.values[role] += row->values[role] ? 1 : 0;
  for (const size_t role : {kLossRole, kNormRole}) had_exponent_[role] = HasExponent(cells[role]);

  if (held_ && held_->step == *step) {
    for (size_t role = kLossRole; role < kRoles; ++role) {
      const std::optional<double>& value = row->values[role];
      if (value && (!held_->values[role] || !std::isfinite(*value))) held_->values[role] = value;
    }
    return absl::OkStatus();
  }
  // A restart goes back now and then; a file that is sorted some other way does all the time.
  if (held_ && *step < held_->step && ++steps_back_ > 2 + account.rows / 5) {
    return absl::InvalidArgumentError(
        absl::StrCat(unit, " ", where, ": the rows are not in order of ",
                     Quoted(account.columns[kStepRole]), "; sort them"));
  }
  if (held_) GW_RETURN_IF_ERROR(sink_(*held_));
  held_ = *row;
  ++account.rows;
  return absl::OkStatus();
}

absl::Status RowBuilder::Finish() {
  if (held_) return sink_(*held_);
  GW_RETURN_IF_ERROR(deferred_);
  if (account.stepless > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("no line has both ", Quoted(account.columns[kStepRole]), " and ",
                     Quoted(account.columns[kLossRole]), "; give --step none to count the rows"));
  }
  return AskForLoss(names);
}

}  // namespace gradwatch::daemon
