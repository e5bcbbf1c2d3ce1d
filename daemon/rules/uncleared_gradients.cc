// uncleared_gradients (warning): a step's gradients are added to those of the steps before it.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr int kLooksUncleared = 3;

// A weight that only the loss uses has its gradient before a rank sees the backward pass begin.
bool IsInCalledModule(const ClosedStep& step, const std::string& weight) {
  return std::ranges::any_of(step.tensors, [&](const Observation& seen) {
    const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
    return tensor.kind == Kind::kActivationGrad && weight.starts_with(tensor.name + ".");
  });
}

class UnclearedRule final : public Rule {
 public:
  std::string_view name() const override { return "uncleared_gradients"; }
  int64_t clear_steps() const override { return 2; }

  Answer Check(const ClosedStep& step) override {
    size_t looked_at = 0;
    size_t uncleared = 0;
    const Observation* largest = nullptr;
    for (const Observation& seen : step.tensors) {
      if (step.roster->tensors()[seen.tensor].kind != Kind::kLeftoverGrad) continue;
      ++looked_at;
      uncleared += seen.summary.zeros < seen.summary.count ? 1 : 0;
      if (largest == nullptr || seen.summary.norm() > largest->summary.norm()) largest = &seen;
    }
    if (largest == nullptr) return Unknown{};
    norm_ = largest->summary.norm();
    const std::string& name = step.roster->tensors()[largest->tensor].name;
    if (uncleared == 0 || (uncleared == 1 && looked_at > 1 && !IsInCalledModule(step, name))) {
      looks_ = 0;
      cleared_at_ = PointOf(step);
      return Clear{};
    }
    if (looks_++ == 0) since_ = PointOf(step);
    if (looks_ < kLooksUncleared) return Unknown{};
    return Finding{
        .kind = IncidentKind::kUnclearedGradients,
        .severity = Severity::kWarning,
        .first = since_,
        .before = cleared_at_,
        .origin = {.phase = Phase::kBackward, .tensor = name},
        .began = absl::StrCat("in ", Quoted(name), uncleared > 1 ? " and others" : ""),
        .evidence = absl::StrCat("its gradient still had a norm of ", Number(*norm_),
                                 " when the backward pass began, so every update also applies "
                                 "the gradients of the steps before"),
        .advice = "call zero_grad() on every optimizer after its step()"};
  }

  std::vector<Measure> measures() const override {
    return {{"leftover_grad_norm",
             "The largest norm that a sampled gradient kept from the last step.", norm_}};
  }

 private:
  int64_t looks_ = 0;
  Point since_;
  std::optional<Point> cleared_at_;
  std::optional<double> norm_;
};

}  // namespace

RuleEntry UnclearedEntry() { return {Make<UnclearedRule>}; }

}  // namespace gradwatch::daemon
