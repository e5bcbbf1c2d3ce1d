// unwatched (warning), for steps that never arrived. Harm may hide in them, so no later step is
// known to be safe until the loss has been shown to be level, or to be still falling.
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {
namespace {

class GapRule final : public Rule {
 public:
  std::string_view name() const override { return "gap"; }
  int64_t clear_steps() const override { return 1; }

  void Recall(const Incident& open) override { gap_ = Gap{open, open.baseline}; }

  Answer Check(const ClosedStep& step) override {
    if (step.after_gap && !gap_) Begin(step);
    previous_ = PointOf(step);
    const std::optional<double> value = step.loss ? step.loss : step.grad_norm;
    if (value && std::isfinite(*value)) {
      if (values_.size() > 0) changes_.Add(std::fabs(*value - latest_));
      values_.Add(latest_ = *value);
      if (gap_ && step.sequence >= gap_->finding.first.sequence && IsSound()) gap_.reset();
    }
    return gap_ ? Answer(gap_->finding) : Clear{};
  }

 private:
  static constexpr size_t kSteps = 10;  // The steps that make a level.

  struct Gap {
    Finding finding;
    std::optional<double> before;  // The levels on each side of the gap.
    std::optional<double> after;
    size_t values = 0;
  };

  void Begin(const ClosedStep& step) {
    const int64_t first = previous_ ? std::min(previous_->sequence + 1, step.sequence) : 0;
    const int64_t missed = std::max<int64_t>(step.sequence - first, 1);
    const auto level = values_.size() == kSteps ? std::optional(values_.Median()) : std::nullopt;
    gap_ = Gap{{.kind = IncidentKind::kUnwatched,
                .severity = Severity::kWarning,
                .first = {first, step.step - missed},
                .before = previous_,
                .harmful = true,
                .baseline = level,
                .began = "while the daemon was away, or too slow",
                .evidence = Counted(missed, "step") + " never arrived",
                .advice = "see the job's own log for those steps"},
               level};
  }

  bool IsSound() {
    Gap& gap = *gap_;
    if (++gap.values < kSteps) return false;
    const double level = values_.Median();
    const double noise = changes_.Median();
    if (!gap.after) gap.after = level;
    if (gap.before) {
      const double margin = std::max(0.1 * std::fabs(*gap.before), 3 * noise);
      if (std::fabs(level - *gap.before) <= margin) return true;
      if (level > *gap.before && !std::exchange(gap.finding.needs_restart, true)) {
        absl::StrAppend(&gap.finding.evidence, ", and over them the loss rose from ",
                        Number(*gap.before), " to ", Number(level));
        gap.finding.advice = "unless the job's own log explains the rise";
      }
      if (level > *gap.before) return false;
    }
    // The loss may have been lower still in the gap, but a run that goes on learning has not
    // diverged.
    return level < *gap.after - std::max(0.01 * std::fabs(*gap.after), 2 * noise);
  }

  Window values_{kSteps};
  Window changes_{4 * kSteps};
  double latest_ = 0;
  std::optional<Point> previous_;
  std::optional<Gap> gap_;
};

}  // namespace

RuleEntry GapEntry() { return {Make<GapRule>}; }

}  // namespace gradwatch::daemon
