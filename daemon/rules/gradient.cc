// grad_explosion (critical): the norm stays over the limit, or keeps growing by orders of magnitude
// in a few steps.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/rules/rule.h"
#include "daemon/rules/wording.h"

namespace gradwatch::daemon {
namespace {

constexpr double kLimit = 1e4;
constexpr int kStepsOverLimit = 3;
// A climb is a row of steps that each grow by kClimbStep. It is an explosion once it has lasted
// kClimbSteps and grown by kClimbTotal.
constexpr double kClimbStep = 1.5;
constexpr int kClimbSteps = 4;
constexpr double kClimbTotal = 1000;

class GradientRule final : public Rule {
 public:
  std::string_view name() const override { return "gradient"; }
  uint64_t quiet_steps() const override { return 10; }

  std::optional<Finding> Check(const ClosedStep& step) override {
    if (!step.grad_norm || !std::isfinite(*step.grad_norm)) return std::nullopt;
    const double norm = *step.grad_norm;
    const bool climbs = previous_norm_ > 0 && norm >= kClimbStep * previous_norm_;
    if (climb_ == 0 && over_limit_ == 0) {
      onset_ = PointOf(step);
      before_onset_ = previous_step_;
      norm_before_ = previous_norm_;
      peak_ = 0;
    }
    climb_ = climbs ? climb_ + 1 : 0;
    over_limit_ = norm > kLimit ? over_limit_ + 1 : 0;
    peak_ = std::fmax(peak_, norm);
    previous_norm_ = norm;
    previous_step_ = step.step;

    if (over_limit_ < kStepsOverLimit &&
        (climb_ < kClimbSteps || norm < kClimbTotal * norm_before_)) {
      return std::nullopt;
    }
    return Finding{.kind = IncidentKind::kGradExplosion,
                   .severity = Severity::kCritical,
                   .first = onset_,
                   .last_clean_step = before_onset_,
                   .began = absl::StrCat("at step ", onset_.step, ", from a norm of ",
                                         Number(norm_before_)),
                   .evidence = absl::StrCat("the gradient norm peaked at ", Number(peak_)),
                   .next = RestartAdvice(before_onset_) + ", with a lower learning rate"};
  }

 private:
  double previous_norm_ = 0;
  std::optional<int64_t> previous_step_;
  int climb_ = 0;
  int over_limit_ = 0;
  Point onset_;
  std::optional<int64_t> before_onset_;
  double norm_before_ = 0;
  double peak_ = 0;
};

}  // namespace

std::unique_ptr<Rule> MakeGradientRule() { return std::make_unique<GradientRule>(); }

}  // namespace gradwatch::daemon
