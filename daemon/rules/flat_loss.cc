// not_learning (warning): gradients flow, and the loss is constant at no better than where it
// began.
#include <cmath>
#include <deque>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {
namespace {

class FlatLossRule final : public Rule {
 public:
  std::string_view name() const override { return "flat_loss"; }

  Answer Check(const ClosedStep& step) override {
    // A log's losses may have been rounded or smoothed.
    is_live_ |= step.vote.has_value();
    if (!step.loss || step.overflow() || step.grad_norm.value_or(0) == 0) return Unknown{};
    if (first_.size() < kFirstSteps) first_.Add(*step.loss);
    if (points_.size() == kSteps) points_.pop_front();
    points_.push_back(PointOf(step));
    losses_.Add(*step.loss);
    newest_.Add(*step.loss);
    if (losses_.size() < kSteps || !is_live_) return Unknown{};
    if (!IsFlat()) {
      found_.reset();
      return Clear{};
    }
    // Weights that do not move are left to the not_learning rule, which knows why.
    if (const Observation* moved = step.Largest(Kind::kWeightChange, &Summary::abs_mean)) {
      weights_move_ = moved->summary.abs_mean > 0;
    }
    if (!weights_move_) return Unknown{};
    if (!found_) found_ = Describe();
    found_->before = PointOf(step);
    return *found_;
  }

 private:
  static constexpr size_t kSteps = 100;
  static constexpr size_t kFirstSteps = 5;
  // A share of the level. Even batches of millions of tokens differ by several times this.
  static constexpr double kFlat = 5e-4;
  static constexpr double kRounding = 1e-6;
  static constexpr double kNearZeroLoss = 0.02;  // A policy's loss is this small by construction.

  bool IsFlat() const {
    const double level = losses_.Median();
    const double spread = losses_.Quantile(0.95) - losses_.Quantile(0.05);
    const double size = std::fabs(level);
    if (size < kNearZeroLoss || spread > kFlat * size) return false;
    // With one fixed batch, a loss has no noise, and may fall very slowly or have converged.
    const bool falls = newest_.Median() < level - std::max(spread / 4, kRounding * size);
    return !falls && level > first_.Median() - 0.02 * size;
  }

  Finding Describe() const {
    const double level = losses_.Median();
    const double choices = std::round(std::exp(level));
    const bool is_chance =
        choices > 1 && choices < 1e3 && std::fabs(std::log(choices) - level) < 2e-4;
    return {
        .kind = IncidentKind::kNotLearning,
        .severity = Severity::kWarning,
        .first = points_.front(),
        .began = absl::StrCat("at step ", points_.front().step, ", or before"),
        .evidence = absl::StrFormat(
            "gradients flow and the weights move, but the loss has stayed at %.5g for %d "
            "steps%s",
            level, kSteps,
            is_chance ? absl::StrCat("; that is chance among ", choices, " answers") : ""),
        .advice =
            "if the loss compares the model with a reference, as DPO's does, make the reference a "
            "frozen copy; if the outputs have collapsed to one point, start over with a lower "
            "learning rate and a warm-up"};
  }

  Window first_{kFirstSteps};
  Window losses_{kSteps};
  Window newest_{kSteps / 4};
  std::deque<Point> points_;
  bool is_live_ = false;
  bool weights_move_ = false;
  std::optional<Finding> found_;
};

}  // namespace

RuleEntry FlatLossEntry() { return {Make<FlatLossRule>}; }

}  // namespace gradwatch::daemon
