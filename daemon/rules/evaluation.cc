// overflow (warning): a pass that was not training ended in values that are not finite, while the
// training steps around it were finite.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

class EvaluationRule final : public Rule {
 public:
  std::string_view name() const override { return "evaluation"; }
  bool inherits() const override { return false; }
  int64_t clear_steps() const override { return 1; }

  Answer Check(const ClosedStep& step) override {
    const std::optional<StepRow> before = std::exchange(previous_, step);
    if (step.overflow() || (before && before->overflow())) return Unknown{};
    Origin origin;
    bool evaluated = false;
    for (const auto& [rank, record] : step.ranks) {
      evaluated |= record.evaluation.has_value();
      if (!record.evaluation || record.evaluation->basis == Basis::kUnknown) continue;
      origin = Combine(origin, Origin::Of({.origin = record.evaluation}, rank->number, rank->host));
    }
    if (!evaluated) return Unknown{};
    if (origin.ranks.empty()) {
      found_.reset();
      return Clear{};
    }
    if (!found_) {
      const Point at = before ? PointOf(*before) : PointOf(step);
      found_ = {
          .kind = IncidentKind::kOverflow,
          .severity = Severity::kWarning,
          .first = at,
          .before = PointOf(before),
          .origin = origin,
          .evidence = absl::StrCat("to the result of an evaluation ", before ? "after" : "before",
                                   " step ", at.step, "; the training steps are finite"),
          .advice =
              "do not choose a checkpoint by this evaluation; find what its data has that "
              "the training data lacks, such as longer sequences, and if it runs in fp16, "
              "use bf16"};
    }
    return *found_;
  }

 private:
  std::optional<StepRow> previous_;
  std::optional<Finding> found_;
};

}  // namespace

RuleEntry EvaluationEntry() { return {Make<EvaluationRule>}; }

}  // namespace gradwatch::daemon
