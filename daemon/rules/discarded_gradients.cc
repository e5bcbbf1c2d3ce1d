// discarded_gradients (warning): step after step, the gradients of some micro-batches are cleared
// before anything has used them.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/streak.h"

namespace gradwatch::daemon {
namespace {

class DiscardedGradientsRule final : public Rule {
 public:
  std::string_view name() const override { return "discarded_gradients"; }
  int64_t clear_steps() const override { return kLooks; }

  Answer Check(const ClosedStep& step) override {
    const Observation* const seen = step.Largest(Kind::kDiscardedPasses, &Summary::min);
    if (seen == nullptr) return Unknown{};
    const Summary& passes = seen->summary;
    looks_.Count(passes.min > 0, {step.sequence - 1, step.step - 1});
    if (looks_.length == 0) return Clear{};
    if (looks_.length < kLooks) return Unknown{};
    return Finding{
        .kind = IncidentKind::kDiscardedGradients,
        .severity = Severity::kWarning,
        .first = looks_.first,
        .before = PointOf(step),
        .began = "in the training loop, between the backward passes of one step",
        .evidence = absl::StrCat("the gradients of ", Number(passes.min), " of each step's ",
                                 Number(passes.max),
                                 " micro-batches are cleared before the update, so their data "
                                 "and their compute are thrown away"),
        .advice = "call zero_grad() once for each optimizer.step(), not for each micro-batch"};
  }

 private:
  static constexpr uint64_t kLooks = 5;

  Streak looks_;
};

}  // namespace

RuleEntry DiscardedGradientsEntry() { return {Make<DiscardedGradientsRule>}; }

}  // namespace gradwatch::daemon
