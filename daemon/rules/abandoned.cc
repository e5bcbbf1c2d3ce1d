// not_learning, where no step ends: the loop drops batch after batch.
//   critical  if the model's values or the loss are not finite in them
//   warning   otherwise, since an evaluation with gradients on looks the same; critical in the end
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr uint32_t kCriticalFinitePasses = 2000;

class AbandonedRule final : public Rule {
 public:
  std::string_view name() const override { return "abandoned"; }

  Answer CheckTime(const Roster& roster, const std::optional<StepRow>& latest,
                   Seconds /*now*/) override {
    const Rank* worst = nullptr;
    bool all_heard = true;
    for (const auto& [number, rank] : roster.ranks()) {
      all_heard &= rank.heartbeat.has_value();
      if (!rank.heartbeat || rank.heartbeat->abandoned == 0) continue;
      if (worst == nullptr || worst->heartbeat->abandoned_origin.empty()) worst = &rank;
    }
    if (worst == nullptr) return all_heard ? Answer(Clear{}) : Unknown{};

    const uint32_t passes = worst->heartbeat->abandoned;
    const std::string& tensor = worst->heartbeat->abandoned_origin;
    Finding finding{.kind = IncidentKind::kNotLearning,
                    .severity = Severity::kCritical,
                    .first = PointAfter(latest),
                    .before = PointOf(latest),
                    .origin = {.ranks = {worst->number}, .host = worst->host},
                    .began = absl::StrCat("rank ", worst->number, " on ", worst->host),
                    .evidence = absl::StrCat("at least ", passes,
                                             " batches in a row were dropped "
                                             "after their forward pass, with no watch.step")};
    if (tensor.empty()) {
      if (!latest) return Unknown{};  // Such as the first rollout of reinforcement learning.
      if (passes < kCriticalFinitePasses) finding.severity = Severity::kWarning;
      finding.advice =
          "see whether the loop skips them because the loss is not finite; if they are an "
          "evaluation, run it under torch.no_grad()";
      return finding;
    }
    const bool in_loss = tensor == "loss";
    finding.origin.phase = in_loss ? Phase::kLoss : Phase::kForward;
    finding.origin.tensor = tensor;
    if (in_loss || ModuleOf(tensor) == kModelInput) {
      absl::StrAppend(&finding.began, ", where the ", in_loss ? "loss" : "model's input",
                      " is not finite");
      finding.advice = "check the data and its labels; dropped batches do not harm the weights";
      return finding;
    }
    absl::StrAppend(&finding.began, ", where the output of module ", Quoted(tensor),
                    " is not finite");
    // The last update may be what broke the model.
    finding.before = latest ? PointBefore(PointOf(*latest)) : std::nullopt;
    finding.harmful = finding.needs_restart = true;
    return finding;
  }
};

}  // namespace

RuleEntry AbandonedEntry() { return {Make<AbandonedRule>}; }

}  // namespace gradwatch::daemon
