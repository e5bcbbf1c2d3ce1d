// router_collapse (warning): a router keeps leaving experts idle, or sends most tokens to a few.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kIdleShare{"idle_expert_share", 0.125, 0, 1};

class RouterCollapseRule final : public Rule {
 public:
  explicit RouterCollapseRule(const Settings& settings)
      : settings_(settings), idle_share_(settings[kIdleShare]) {}

  std::string_view name() const override { return "router_collapse"; }
  int64_t clear_steps() const override { return 5; }

  int64_t reach() const override {
    int64_t reach = kNoReach;
    for (const auto& [tensor, router] : routers_) {
      if (router.readings > 0) reach = std::min(reach, router.since.sequence - 1);
    }
    return reach;
  }

  Answer Check(const ClosedStep& step) override {
    if (step.overflow() || !step.finished) return Unknown{};
    const Observation* named = nullptr;
    std::optional<double> idle;
    for (const Observation& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      if ((tensor.kind != Kind::kExpertLoad && !IsProbeOf(Kind::kExpertLoad, tensor)) ||
          seen.summary.mean <= 0 || settings_.Silences(tensor.name)) {
        continue;
      }
      idle = std::max(idle.value_or(0), Idle(seen.summary));
      Router& router = routers_[seen.tensor];
      if (Idle(seen.summary) < idle_share_ && InUse(seen.summary) > kLeastInUse) {
        router.readings = 0;
      } else if (router.readings++ == 0) {
        router.since = PointOf(step);
      }
      if (router.readings >= kReadings && step.sequence >= router.since.sequence + kSteps &&
          (named == nullptr || router.readings > routers_[named->tensor].readings)) {
        named = &seen;
      }
    }
    if (!idle) return Unknown{};
    idle_ = idle;
    if (named != nullptr) return Describe(step, *named);
    const auto uneven = [](const auto& entry) { return entry.second.readings > 0; };
    return std::ranges::any_of(routers_, uneven) ? Answer(Unknown{}) : Clear{};
  }

  std::vector<Measure> measures() const override {
    return {{"experts_idle_ratio", "The largest share of a layer's experts with no token.", idle_}};
  }

 private:
  // A young router is often uneven for a while.
  static constexpr int64_t kReadings = 5;
  static constexpr int64_t kSteps = 100;
  static constexpr double kLeastInUse = 0.25;

  struct Router {
    int64_t readings = 0;  // Uneven ones in a row.
    Point since;
  };

  static double Idle(const Summary& load) {
    return static_cast<double>(load.zeros) / static_cast<double>(load.count);
  }

  // The share of the experts that would be as uneven if they split all tokens between them.
  static double InUse(const Summary& load) { return std::pow(load.mean / load.rms(), 2); }

  Finding Describe(const ClosedStep& step, const Observation& seen) {
    const std::string& name = step.roster->tensors()[seen.tensor].name;
    const Point since = routers_[seen.tensor].since;
    return {.kind = IncidentKind::kRouterCollapse,
            .severity = Severity::kWarning,
            .first = since,
            .before = PointBefore(since),
            .origin = {.phase = Phase::kForward, .tensor = name},
            .began = "in the router of " + Quoted(name),
            .evidence =
                absl::StrCat(Number(100 * Idle(seen.summary)),
                             "% of its experts get no tokens, and the busiest gets ",
                             Number(seen.summary.max / seen.summary.mean), " times an even share"),
            .advice = "add or raise the load-balancing loss, or lower the router's learning rate"};
  }

  const Settings& settings_;
  const double idle_share_;
  std::map<uint32_t, Router> routers_;
  std::optional<double> idle_;
};

}  // namespace

RuleEntry RouterCollapseEntry() { return {Make<RouterCollapseRule>, {kIdleShare}}; }

}  // namespace gradwatch::daemon
