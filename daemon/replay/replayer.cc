#include "daemon/replay/replayer.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// A log does not say whether a bad step was skipped. The step counts as skipped if the loss is
// finite within this many rows.
constexpr size_t kRowsAhead = 3;

bool IsBad(const std::optional<double>& value) { return value && !std::isfinite(*value); }

// The Transformers Trainer leaves NaN out of the losses that it averages, and so logs 0.
bool HidesBadLoss(const LogRow& row) {
  return row.values[kLossRole] == 0.0 && IsBad(row.values[kNormRole]);
}

// Whether the row shows weights that work: a finite loss or, with no loss logged, a finite norm.
bool Works(const LogRow& row) {
  return !HidesBadLoss(row) && !IsBad(row.values[row.values[kLossRole] ? kLossRole : kNormRole]);
}

}  // namespace

absl::Status Replayer::Add(const LogRow& row) {
  if (!ahead_.empty() && row.step < ahead_.back().step) EndAttempt(/*superseded=*/true);
  if (!engine_) {
    if (attempts_.size() == kMaxAttempts || incidents_ > kMaxIncidents) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "it has more than ", kMaxAttempts, " restarts or ", kMaxIncidents, " incidents"));
    }
    spans_.push_back({PastOf(row.step), row.step, row.step});
    attempts_.push_back({{.job = job_,
                          .name = absl::StrCat(attempts_.size() + 1),
                          .world_size = 0,
                          .end = End::kClean}});
    engine_.emplace(MakeEngine(
        {job_, attempts_.back().row.name, "", [this] { return spans_.back().past; }}, settings_));
    engine_->Inherit();
  }
  spans_.back().last = row.step;
  ahead_.push_back(row);
  if (ahead_.size() == kRowsAhead) RunOldest();
  return absl::OkStatus();
}

Past Replayer::PastOf(int64_t first_step) const {
  for (size_t i = spans_.size(); first_step > 1 && i-- > 0;) {
    const auto& [past, first, last] = spans_[i];
    if (first >= first_step) continue;
    const auto& [row, incidents] = attempts_[i];
    const double rows = static_cast<double>(first_step - 1 - first) *
                        static_cast<double>(row.steps - 1) /
                        static_cast<double>(std::max<int64_t>(last - first, 1));
    return past.Extend(row.name, incidents, {static_cast<int64_t>(rows), first_step - 1});
  }
  return {};
}

void Replayer::RunOldest() {
  const auto& [number, adversarial_or_rl, values] = ahead_.front();
  AttemptRow& attempt = attempts_.back().row;
  step_.sequence = attempt.next_sequence++;
  attempt.steps = attempt.next_sequence;
  step_.step = number;
  step_.objective = adversarial_or_rl ? Objective::kLikelyOther : Objective::kUnknown;
  step_.loss = HidesBadLoss(ahead_.front()) ? NAN : values[kLossRole];
  step_.bad_loss = IsBad(step_.loss);
  step_.bad_gradient = IsBad(values[kNormRole]);
  step_.grad_norm = step_.bad_gradient ? INFINITY : values[kNormRole];
  step_.loss_scale = values[kScaleRole];
  step_.learning_rate = values[kRateRole];
  step_.guarded = std::any_of(ahead_.begin(), ahead_.end(), Works);
  engine_->OnStep(step_);
  attempt.overflow_steps += step_.overflow() ? 1 : 0;
  if (visit_) visit_(step_);
  ahead_.pop_front();
}

void Replayer::EndAttempt(bool superseded) {
  while (!ahead_.empty()) RunOldest();
  engine_->OnEnd(Applied::kUnknown);
  if (superseded) engine_->CloseAll();
  engine_->Settle();
  attempts_.back().incidents.assign(engine_->incidents().begin(), engine_->incidents().end());
  incidents_ += engine_->incidents().size();
  engine_.reset();
}

std::vector<Replayer::Attempt> Replayer::Finish() {
  if (engine_) EndAttempt(/*superseded=*/false);
  return std::move(attempts_);
}

}  // namespace gradwatch::daemon
