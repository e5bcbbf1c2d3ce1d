#include "daemon/replay/bars.h"

#include <algorithm>
#include <utility>

#include "daemon/replay/numbers.h"
#include "daemon/replay/rounded_steps.h"

namespace gradwatch::daemon {
namespace {

std::optional<double> ParseCount(std::string_view text) {
  if (const std::optional<RoundedStep> rounded = ParseRoundedStep(text)) return rounded->value;
  return ParseNumber(text, '.');
}

}  // namespace

bool TqdmBar::Draw(std::string_view counter, const std::string& values, std::string_view text) {
  const size_t slash = std::min(counter.find('/'), counter.size());
  const double count = ParseCount(counter.substr(0, slash)).value_or(0);
  const std::optional<double> total =
      ParseCount(counter.substr(std::min(slash + 1, counter.size())));
  const bool is_other = total != total_;
  if (is_other && values.empty() && !values_.empty()) return false;  // Another bar, as for saving.

  // What is copied from a terminal has only the last drawing of each bar.
  const bool only_ends = !round_.has_run && count_ == total && count == total && text != text_;
  const bool begins = is_other || !count_ || count < *count_ || only_ends;
  if (begins) {
    // A bar that clears itself need not draw its last count.
    rounds_ +=
        count_ && (!total_ || *count_ + round_.last_move >= *total_) && !values_.empty() ? 1 : 0;
    round_ = {};
  } else if (count > *count_) {
    round_.last_move = count - *count_;
  }
  const bool moved = begins || count != count_;
  const bool is_new = values != values_ || only_ends;
  round_.has_run |= count != total;
  redraws_ |= is_new && !moved;
  total_ = total;
  count_ = count;
  values_ = values;
  text_ = text;

  const bool awaited = std::exchange(awaits_values_, false);
  if (values.empty()) return false;
  round_.from_zero |= is_new && count == 0;
  if (is_new) return true;
  if (count == 0 || (round_.from_zero && count == total)) return false;
  if (!moved) return awaited;  // The new values equal the old.
  // A bar is drawn once more as it closes. If the step before got no values, the closing drawing
  // has no new values either.
  awaits_values_ = redraws_ && !(awaited && count == total);
  return !redraws_;
}

KerasBar::Drawn KerasBar::Draw(const KerasDrawing& drawing) {
  const bool is_announced = std::exchange(is_announced_, false);
  // The first epoch of a generator learns its total as it ends.
  const bool alike =
      last_ && (drawing.total == last_->total || (!last_->total && drawing.count >= last_->count));
  const bool goes_on = !is_announced && alike && !last_->is_final && drawing.count >= last_->count;
  // `evaluate` draws the same bar with no heading. `fit` also prints no heading for a single epoch.
  if (last_ && !is_announced && !goes_on && (has_headings_ || !alike)) {
    last_->is_final |= alike;
    return Drawn::kEvaluation;
  }
  last_ = {drawing.count, drawing.total, {}, drawing.is_final};
  return goes_on ? Drawn::kAgain : Drawn::kFirst;
}

}  // namespace gradwatch::daemon
