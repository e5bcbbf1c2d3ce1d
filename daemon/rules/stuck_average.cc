// stuck_weights (warning): an average of the weights is kept in 16 bits, and its updates round
// away.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/streak.h"

namespace gradwatch::daemon {
namespace {

class StuckAverageRule final : public Rule {
 public:
  explicit StuckAverageRule(const Settings& settings) : settings_(settings) {}

  std::string_view name() const override { return "stuck_average"; }
  int64_t clear_steps() const override { return 2; }

  Answer Check(const ClosedStep& step) override {
    const Observation* const worst = step.Largest(Kind::kStuckAverage, &Summary::mean);
    if (worst == nullptr) return Unknown{};
    const std::string& name = step.roster->tensors()[worst->tensor].name;
    readings_.Count(worst->summary.mean > 0.5 && !settings_.Silences(name), PointOf(step));
    if (readings_.length == 0) return Clear{};
    if (readings_.length < 2) return Unknown{};
    return Finding{
        .kind = IncidentKind::kStuckWeights,
        .severity = Severity::kWarning,
        .first = readings_.first,
        .before = PointOf(step),
        .origin = {.tensor = name},
        .began = absl::StrCat("in ", Quoted(name), ", which looks like an average of a weight"),
        .evidence = absl::StrCat(
            "it is written, but ", std::lround(100 * worst->summary.mean),
            "% of its elements lag behind that weight and have not moved in 100 steps, because "
            "the updates are too small for 16 bits, and round away"),
        .advice = "keep the average in float32"};
  }

 private:
  const Settings& settings_;
  Streak readings_;
};

}  // namespace

RuleEntry StuckAverageEntry() { return {Make<StuckAverageRule>}; }

}  // namespace gradwatch::daemon
