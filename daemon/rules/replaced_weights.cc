// update_spike (warning): an attempt's first update changes the weights by far more than its
// learning rate can.
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

class ReplacedWeightsRule final : public Rule {
 public:
  std::string_view name() const override { return "replaced_weights"; }
  bool inherits() const override { return false; }

  Answer Check(const ClosedStep& step) override {
    if (has_moved_) return Clear{};
    std::optional<Finding> finding = Judge(step);
    if (has_moved_) sizes_.clear();
    NoteBounds(step);
    return finding ? Answer(*finding) : Unknown{};
  }

 private:
  // Optimizers move an element by about the rate, times its gradient or its weight if larger.
  static constexpr double kAboveRate = 20;
  // Of the weight's size. Masters that differ from their 16-bit weights by rounding are no fault.
  static constexpr double kLeastShare = 0.02;

  void NoteBounds(const ClosedStep& step) {
    previous_ = step;
    rate_ = step.learning_rate;
    for (const double rate : step.rates) highest_rate_ = std::fmax(highest_rate_, rate);
    gradient_ = 0;
    for (const Observation& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      if (tensor.kind == Kind::kGrad) gradient_ = std::max(gradient_, seen.summary.rms());
      if (tensor.kind == Kind::kParam && !has_moved_) sizes_[tensor.name] = seen.summary.rms();
    }
    has_moved_ |= step.sequence > kMostSkippedSteps;
  }

  std::optional<Finding> Judge(const ClosedStep& step) {
    size_t compared = 0;
    size_t replaced = 0;
    const std::string* name = nullptr;
    double share = 0;
    for (const Observation& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      if (tensor.kind != Kind::kFirstChange) continue;
      const double change = seen.summary.rms();
      has_moved_ |= change > 0;
      const auto size = sizes_.find(tensor.name);
      if (size == sizes_.end() || size->second == 0 || !rate_) continue;
      ++compared;
      const double rate = std::max(*rate_, highest_rate_);
      if (change <= kAboveRate * rate * std::max({1.0, gradient_, size->second}) ||
          change <= kLeastShare * size->second) {
        continue;
      }
      if (replaced++ == 0) std::tie(name, share) = std::pair(&tensor.name, change / size->second);
    }
    if (2 * replaced <= compared || previous_.overflow() || step.overflow()) return std::nullopt;
    return Finding{
        .kind = IncidentKind::kUpdateSpike,
        .severity = Severity::kWarning,
        .first = PointOf(previous_),
        .origin = {.tensor = *name},
        .began = absl::StrCat("in the first update, which replaced ", replaced, " of ",
                              Counted(compared, "weight")),
        .evidence = absl::StrCat(Quoted(*name), " changed by ", Number(share),
                                 " of its size, which a learning rate of ", Number(*rate_),
                                 " cannot do, but master weights from before a load can"),
        .advice =
            "if the optimizer has master weights, they were copied before the checkpoint was "
            "loaded: load it first, or copy them again, and start over"};
  }

  static constexpr int64_t kMostSkippedSteps = 40;

  bool has_moved_ = false;
  StepRow previous_;
  std::optional<double> rate_;
  double highest_rate_ = 0;
  double gradient_ = 0;
  std::map<std::string, double> sizes_;
};

}  // namespace

RuleEntry ReplacedWeightsEntry() { return {Make<ReplacedWeightsRule>}; }

}  // namespace gradwatch::daemon
