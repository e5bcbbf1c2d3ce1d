// headroom (warning): a block's casts to fp8 keep clamping values that are far out of range.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/streak.h"

namespace gradwatch::daemon {
namespace {

class SaturationRule final : public Rule {
 public:
  explicit SaturationRule(const Settings& settings) : settings_(settings) {}

  std::string_view name() const override { return "saturation"; }

  Answer Check(const ClosedStep& step) override {
    const Observation* const worst = step.Largest(Kind::kSaturation, &Summary::max);
    if (worst == nullptr || step.overflow()) return Unknown{};
    const std::string& block = step.roster->tensors()[worst->tensor].name;
    readings_.Count(worst->summary.max > kShare && !settings_.Silences(block), PointOf(step));
    if (readings_.length == 0) return Clear{};
    if (readings_.length < kReadings) return Unknown{};
    return Finding{
        .kind = IncidentKind::kHeadroom,
        .severity = Severity::kWarning,
        .first = readings_.first,
        .before = PointOf(step),
        .origin = {.phase = Phase::kForward, .tensor = block},
        .began = "in a cast to fp8 in " + Quoted(block),
        .evidence = absl::StrCat(Number(100 * worst->summary.max),
                                 "% of its values are beyond the top of the format, and saturate"),
        .advice =
            "the cast's scale is too large: check the record of the largest values that it is "
            "computed from, or scale by the current tensor"};
  }

 private:
  // A delayed scale lags now and then, but by a few elements.
  static constexpr double kShare = 0.005;
  static constexpr uint64_t kReadings = 3;

  const Settings& settings_;
  Streak readings_;
};

}  // namespace

RuleEntry SaturationEntry() { return {Make<SaturationRule>}; }

}  // namespace gradwatch::daemon
