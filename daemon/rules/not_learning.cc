// not_learning: for many steps, all gradients are zero, no step is applied, or no weight moves. It
// is critical, or a warning where that may be as planned.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/stillness.h"
#include "daemon/rules/streak.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kIdleSteps{"not_learning_steps", 25, 0, 1e9};

// A rate of zero may be a pause in the schedule, or its late start, for these multiples of
// not_learning_steps.
constexpr double kPlannedPause = 4;
constexpr double kPlannedStart = 40;
constexpr size_t kComparedLosses = 5;

class NotLearningRule final : public Rule {
 public:
  explicit NotLearningRule(const Settings& settings)
      : not_learning_steps_(settings[kIdleSteps]), weights_(not_learning_steps_) {}

  std::string_view name() const override { return "not_learning"; }
  int64_t clear_steps() const override { return 1; }

  void Recall(const Incident& open) override { were_still_ = open.baseline.has_value(); }

  Answer Check(const ClosedStep& step) override {
    if (!step.finished) return Unknown{};
    // Steps that are skipped because they overflow are other rules' to judge.
    if (step.previous_applied != Applied::kUnknown) {
      skipped_.Count(step.previous_applied == Applied::kNo && !previous_.bad_gradient,
                     PointOf(previous_));
    }
    if (step.grad_norm) zero_.Count(*step.grad_norm == 0, PointOf(step));
    const bool learns = LearnsAllTheSame(step);
    previous_ = step;
    if (step.learning_rate > 0) first_with_rate_ = std::min(first_with_rate_, step.sequence);
    weights_.Add(step);

    const auto limit = static_cast<uint64_t>(std::ceil(not_learning_steps_));
    if (zero_.length >= limit && (!learns || step.vote)) return DescribeZeros(step, learns);
    if (skipped_.length < limit) {
      if (weights_.all()) return DescribeStillness(step);
      if (were_still_ && !weights_.compared()) return Unknown{};
      const bool looked = step.grad_norm || step.previous_applied != Applied::kUnknown;
      return looked ? Answer(Clear{}) : Unknown{};
    }
    return Describe(skipped_, "the optimizer has applied no update for ",
                    "find what skips optimizer.step(); if the loop has made a new optimizer, pass "
                    "it to watch.set_optimizer");
  }

 private:
  // Some trainers log a norm of 0 when they do not compute one, and some loops have used their
  // gradients by the time that they are read. The loss gives them away.
  bool LearnsAllTheSame(const ClosedStep& step) {
    if (!step.loss || !std::isfinite(*step.loss)) return false;
    if (zero_.length <= 1) first_loss_ = *step.loss;
    if (zero_.length <= kComparedLosses) first_loss_ = std::min(first_loss_, *step.loss);
    losses_.Add(*step.loss);
    return losses_.Quantile(step.vote ? 1 : 0.5) < first_loss_ - 0.02 * std::fabs(first_loss_);
  }

  Finding DescribeZeros(const ClosedStep& step, bool learns) const {
    Finding finding = Describe(
        zero_, "every gradient has been zero for ",
        "check that the loss depends on the weights; look for a mask, a detach or frozen layers");
    if (learns) {
      finding.advice =
          "the loss falls all the same, so the gradients are used and cleared before they are "
          "read; call watch.step before the gradients are used";
    } else if (step.objective > Objective::kMinimize) {
      finding.advice =
          "in RL, gradients are zero while all answers to a prompt get equal rewards; check the "
          "reward function, unless rewards are meant to be rare";
    } else {
      return finding;
    }
    finding.severity = Severity::kWarning;
    return finding;
  }

  static Finding Describe(const Streak& streak, const char* what, const char* advice) {
    return {.kind = IncidentKind::kNotLearning,
            .severity = Severity::kCritical,
            .first = streak.first,
            .before = streak.before,
            .began = absl::StrCat("at step ", streak.first.step),
            .evidence = what + Counted(streak.length, "step"),
            .advice = advice};
  }

  Finding DescribeStillness(const ClosedStep& step) const {
    const Stillness::Still& last = *std::ranges::max_element(
        weights_.still(), {}, [](const Stillness::Still& still) { return still.since.sequence; });
    const bool may_be_planned =
        last.cause == Stillness::Cause::kZeroRate &&
        static_cast<double>(step.sequence - last.since.sequence) <
            not_learning_steps_ *
                (first_with_rate_ < last.since.sequence ? kPlannedPause : kPlannedStart);
    return {.kind = IncidentKind::kNotLearning,
            .severity = may_be_planned ? Severity::kWarning : Severity::kCritical,
            .first = last.since,
            .before = PointBefore(last.since),
            .baseline = weights_.still().size(),
            .began = absl::StrCat("at step ", last.since.step, ", or a little before"),
            .evidence = absl::StrCat("there are gradients, but the model has not changed for ",
                                     Counted(step.sequence - last.since.sequence, "step"),
                                     ", because ", Stillness::Reason(last)),
            .advice = Stillness::Cure(last)};
  }

  const double not_learning_steps_;
  Stillness weights_;
  bool were_still_ = false;  // Before the daemon's restart.
  StepRow previous_;
  Streak zero_;
  Streak skipped_;
  double first_loss_ = 0;
  Window losses_{kComparedLosses};
  int64_t first_with_rate_ = INT64_MAX;
};

}  // namespace

RuleEntry NotLearningEntry() { return {Make<NotLearningRule>, {kIdleSteps}}; }

}  // namespace gradwatch::daemon
