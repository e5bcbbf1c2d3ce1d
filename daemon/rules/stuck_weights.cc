// stuck_weights (warning): some weights get gradients and do not change, while others do.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/stillness.h"

namespace gradwatch::daemon {
namespace {

class StuckWeightsRule final : public Rule {
 public:
  explicit StuckWeightsRule(const Settings& settings) : settings_(settings) {}

  std::string_view name() const override { return "stuck_weights"; }
  int64_t clear_steps() const override { return 1; }

  Answer Check(const ClosedStep& step) override {
    if (!weights_.Add(step)) return Unknown{};
    const Stillness::Still* named = nullptr;
    size_t count = 0;
    for (const Stillness::Still& still : weights_.still()) {
      if (still.excused || settings_.Silences(NameOf(still, step))) continue;
      ++count;
      if (named == nullptr || still.cause > named->cause) named = &still;
    }
    if (count > 0 || weights_.compared()) stuck_ = count;
    // With no weight moving, the not_learning rule has more to say.
    if (weights_.all()) return Unknown{};
    if (named == nullptr) return weights_.compared() ? Answer(Clear{}) : Unknown{};
    const std::string& name = NameOf(*named, step);
    return Finding{
        .kind = IncidentKind::kStuckWeights,
        .severity = Severity::kWarning,
        .first = named->since,
        .before = PointOf(step),
        .origin = {.tensor = name},
        .began = absl::StrCat("in ", Quoted(name),
                              count > 1 ? " and " + Counted(count - 1, "other weight") : ""),
        .evidence = "it is trainable and gets gradients, but is not updated, because " +
                    Stillness::Reason(*named),
        .advice = Stillness::Cure(*named) + "; if it is meant to stay as it is, freeze it"};
  }

  std::vector<Measure> measures() const override {
    return {{"weights_stuck", "Trainable tensors that get gradients and do not change.", stuck_}};
  }

 private:
  static constexpr double kPatience = 25;

  static const std::string& NameOf(const Stillness::Still& still, const ClosedStep& step) {
    return step.roster->tensors()[still.gradient].name;
  }

  const Settings& settings_;
  Stillness weights_{kPatience};
  std::optional<double> stuck_;
};

}  // namespace

RuleEntry StuckWeightsEntry() { return {Make<StuckWeightsRule>}; }

}  // namespace gradwatch::daemon
