// attention_logits (warning): a block's attention logits are large, and far above their start.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/growth.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kLogitLimit{"attention_logit_limit", 1000};

class AttentionLogitsRule final : public Rule {
 public:
  explicit AttentionLogitsRule(const Settings& settings)
      : settings_(settings), growth_({settings[kLogitLimit], kFactor, kReadings, INT64_MAX}) {}

  std::string_view name() const override { return "attention_logits"; }
  int64_t clear_steps() const override { return kReadings; }
  int64_t reach() const override { return growth_.reach(); }
  void Recall(const Incident& open) override { growth_.Recall(open); }

  Answer Check(const ClosedStep& step) override {
    if (step.overflow() || !step.finished) return Unknown{};
    std::vector<Growth::Size> sizes;
    for (const Observation& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      if ((tensor.kind == Kind::kAttentionLogit || IsProbeOf(Kind::kAttentionLogit, tensor)) &&
          !settings_.Silences(tensor.name)) {
        sizes.push_back({seen.tensor, std::max(seen.summary.max, 0.0)});  // A mask is far below 0.
      }
    }
    if (sizes.empty()) return Unknown{};
    Answer answer = growth_.Add(step, sizes);
    if (Finding* const finding = std::get_if<Finding>(&answer)) {
      finding->kind = IncidentKind::kAttentionLogits;
      finding->began = "in the attention of " + Quoted(finding->origin.tensor);
      finding->evidence =
          absl::StrCat("its largest logit, or a bound on it, has grown from ",
                       Number(growth_.episode().from), " to ", Number(growth_.episode().now),
                       "; at that size a head attends to one token, and stops learning");
      finding->advice = "normalise the queries and keys (QK-norm), or lower the learning rate";
    }
    return answer;
  }

  std::vector<Measure> measures() const override {
    return {{"attention_logit_max", "A bound on the largest attention logit.", growth_.largest()}};
  }

 private:
  static constexpr double kFactor = 4;
  static constexpr int kReadings = 2;

  const Settings& settings_;
  Growth growth_;
};

}  // namespace

RuleEntry AttentionLogitsEntry() { return {Make<AttentionLogitsRule>, {kLogitLimit}}; }

}  // namespace gradwatch::daemon
