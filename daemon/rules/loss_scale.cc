// loss_scale_collapse (critical): the scale keeps falling after it had settled, or overflows go on
// at a scale of 1 or less.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kFall{"loss_scale_fall", 1024, 1};

constexpr int kStepsToSettle = 10;
// After this many clean steps, or once it grows, the scale has a new level to fall from.
constexpr int kStepsToForget = 1000;
constexpr int kOverflowsAtOne = 3;

class LossScaleRule final : public Rule {
 public:
  explicit LossScaleRule(const Settings& settings) : loss_scale_fall_(settings[kFall]) {}

  std::string_view name() const override { return "loss_scale"; }

  Answer Check(const ClosedStep& step) override {
    if (!step.loss_scale) return Unknown{};
    const double scale = *step.loss_scale;
    dynamic_ |= scale != 1;  // Some trainers log a scale of 1 when they have none.
    const bool grew = scale > std::exchange(previous_scale_, scale);
    if (!step.bad_gradient) {
      overflows_at_one_ = 0;
      last_clean_ = PointOf(step);
      if (++clean_steps_ >= kStepsToSettle) fall_.reset();
      if (clean_steps_ >= kStepsToForget ||
          (settled_ > 0 ? grew : clean_steps_ >= kStepsToSettle)) {
        settled_ = scale;
      }
      return Clear{};
    }
    clean_steps_ = 0;
    if (!fall_) fall_ = {PointOf(step), scale};
    overflows_at_one_ = scale <= 1 ? overflows_at_one_ + 1 : 0;
    if (!dynamic_ ||
        (overflows_at_one_ < kOverflowsAtOne && scale * loss_scale_fall_ >= settled_)) {
      return Unknown{};  // Most scalers overflow now and then.
    }
    return Finding{
        .kind = IncidentKind::kLossScaleCollapse,
        .severity = Severity::kCritical,
        .first = fall_->first,
        .before = last_clean_,
        .origin = step.origin,
        .evidence = absl::StrCat("the loss scale has fallen from ",
                                 Number(std::max(settled_, fall_->second)), " to ", Number(scale),
                                 ", and steps still overflow"),
        .advice = absl::StrCat("no scale will help: run the part that overflows in fp32 or bf16",
                               step.guarded && !step.bad_parameter
                                   ? "; the skipped steps have not harmed the weights"
                                   : "")};
  }

 private:
  const double loss_scale_fall_;
  double previous_scale_ = 0;
  double settled_ = 0;
  bool dynamic_ = false;
  int64_t clean_steps_ = 0;
  int64_t overflows_at_one_ = 0;
  std::optional<Point> last_clean_;
  std::optional<std::pair<Point, double>> fall_;  // Its first step, and the scale then.
};

}  // namespace

RuleEntry LossScaleEntry() { return {Make<LossScaleRule>, {kFall}}; }

}  // namespace gradwatch::daemon
