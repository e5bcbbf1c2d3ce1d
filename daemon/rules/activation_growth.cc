// activation_growth (warning): a module's output is large, and far above what it was not long ago.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/growth.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kActivationLimit{"activation_rms_limit", 30};
constexpr Setting kActivationFactor{"activation_growth_factor", 20, 1};

class ActivationGrowthRule final : public Rule {
 public:
  explicit ActivationGrowthRule(const Settings& settings)
      : settings_(settings),
        growth_({settings[kActivationLimit], settings[kActivationFactor], kReadings, kMemory}) {}

  std::string_view name() const override { return "activation_growth"; }
  int64_t clear_steps() const override { return kReadings; }
  int64_t reach() const override { return growth_.reach(); }
  void Recall(const Incident& open) override { growth_.Recall(open); }

  Answer Check(const ClosedStep& step) override {
    if (step.overflow() || !step.finished) return Unknown{};
    sizes_.clear();
    for (const Observation& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      // A further output may be a state that counts upward by design, as an LSTM's cell does.
      if (tensor.kind != Kind::kActivation || tensor.name != ModuleOf(tensor.name) ||
          seen.summary.finite() == 0 || IsProbeOf(Kind::kAttentionLogit, tensor) ||
          settings_.Silences(tensor.name)) {
        continue;
      }
      sizes_.push_back({seen.tensor, seen.summary.rms()});
    }
    if (sizes_.empty()) return Unknown{};
    Answer answer = growth_.Add(step, sizes_);
    if (Finding* const finding = std::get_if<Finding>(&answer)) {
      finding->kind = IncidentKind::kActivationGrowth;
      finding->began = "in the output of module " + Quoted(finding->origin.tensor);
      finding->evidence = absl::StrCat("its RMS has grown from ", Number(growth_.episode().from),
                                       " to ", Number(growth_.episode().now));
      finding->advice =
          "lower the learning rate or warm up for longer, since this often ends in a divergence; "
          "weight decay also holds it back";
    }
    return answer;
  }

  std::vector<Measure> measures() const override {
    return {{"activation_rms_max", "The largest RMS of an observed output.", growth_.largest()}};
  }

 private:
  static constexpr int kReadings = 10;
  static constexpr int64_t kMemory = 1000;

  const Settings& settings_;
  Growth growth_;
  std::vector<Growth::Size> sizes_;
};

}  // namespace

RuleEntry ActivationGrowthEntry() {
  return {Make<ActivationGrowthRule>, {kActivationLimit, kActivationFactor}};
}

}  // namespace gradwatch::daemon
