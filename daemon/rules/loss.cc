// One episode of a high loss:
//   loss_spike (warning)   the loss is far above its own recent range, or a little above for long
//   divergence (critical)  the loss has left its best level and stays away, runs away, or blew up
//                          at the start
//   divergence (warning)   the same, where that may be no harm, or the run ends before it is sure
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/batch_share.h"
#include "daemon/rules/divergence.h"
#include "daemon/rules/loss_spikes.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kMargin{"divergence_margin", 0.1};
constexpr Setting kDivergenceSteps{"divergence_steps", 30, 0, 1e9};

// A loss that starts nearer to zero than this may be zero by construction, as in GRPO.
constexpr double kStartNearZero = 0.02;
constexpr double kLeastJump = 0.25;
// Multiples of the first loss, or of 1 if that is larger. Values that bootstrap grow, but not by
// kBlownUpIfMoving.
constexpr double kBlownUp = 100;
constexpr double kBlownUpIfMoving = 1e4;

class LossRule final : public Rule {
 public:
  explicit LossRule(const Settings& settings)
      : configured_(settings.objective),
        objective_(configured_),
        departure_(settings[kMargin], settings[kDivergenceSteps]) {}

  std::string_view name() const override { return "loss"; }

  int64_t reach() const override {
    if (trend_.age() == 0) return kNoReach;
    if (start_.possible(trend_)) return trend_.start().sequence - 1;
    // A jump of the learning rate may date a divergence a little earlier.
    return std::min(departure_.clean(trend_) - LossTrend::kLevelSteps / 2, rise_.reach());
  }

  std::optional<int64_t> suspects() const override {
    if (!(departure_.away() || departure_.IsLeaving(trend_)) || !MeantToFall()) return std::nullopt;
    return departure_.clean(trend_);
  }

  void Inherit(const Incident& harm) override { inherited_ = harm.baseline; }

  void Recall(const Incident& open) override { diverged_ = open.kind == IncidentKind::kDivergence; }

  Answer Check(const ClosedStep& step) override {
    if (inherited_ && step.sequence >= 0) {
      trend_.Inherit(*std::exchange(inherited_, {}));
      diverged_ = true;
    }
    if (step.objective != Objective::kUnknown &&
        (step.objective < Objective::kLikelyOther || configured_ == Objective::kUnknown)) {
      objective_ = step.objective;
    }
    if (!step.loss || !std::isfinite(*step.loss)) return Unknown{};
    const std::optional<Finding> jump =
        jump_.Check(trend_, PointOf(step), *step.loss, batch_.Of(step));
    trend_.Add(PointOf(step), *step.loss);
    const std::optional<Finding> rise = rise_.Check(trend_);
    std::optional<Finding> divergence = departure_.Check(trend_, step);
    if (runaway_.Check(trend_) && MeantToFall() && !start_.possible(trend_) && !divergence) {
      divergence = departure_.Describe(trend_);
      divergence->first = runaway_.first();
      divergence->evidence = absl::StrCat("the loss had been down at ", Number(trend_.best()),
                                          ", and has run away to ", Number(trend_.latest()));
    }
    if (std::optional<Finding> bad = start_.Check(trend_)) divergence = std::move(bad);

    if (divergence && (diverged_ || Counts())) {
      diverged_ = true;
      return *divergence;
    }
    diverged_ &= departure_.away() || trend_.age() < LossTrend::kLevelSteps;
    if (divergence && MayFall() && trend_.level() - trend_.best() > kLeastJump) {
      return InDoubt(*std::move(divergence),
                     "nothing if this loss is not meant to fall, as in RL or a GAN; say which with "
                     "`objective`");
    }
    if (jump && !IsRounding() && objective_ != Objective::kMoving) return *jump;
    if (!MeantToFall()) return Clear{};
    if (rise) return *rise;
    return departure_.away() ? Answer(Unknown{}) : Clear{};
  }

  std::optional<Finding> AtEnd() const override {
    if (!departure_.away() || diverged_ || !MeantToFall()) return std::nullopt;
    return InDoubt(departure_.Describe(trend_),
                   "the run ended before it could come back, so evaluate its last weights");
  }

  std::string_view unseen() const override {
    if (objective_ == Objective::kMoving) {
      return "a rise of the loss: it has an adversary or a moving target, so it need not fall";
    }
    return objective_ == Objective::kOther ? "a rise of the loss: the objective is \"other\"" : "";
  }

 private:
  static Finding InDoubt(Finding divergence, const char* advice) {
    divergence.severity = Severity::kWarning;
    divergence.harmful = divergence.needs_restart = false;
    divergence.advice = advice;
    return divergence;
  }

  bool MayFall() const {
    return objective_ != Objective::kOther && objective_ != Objective::kMoving;
  }

  // With no objective given, a loss is meant to fall if it is not negative, and either began clear
  // of zero or has halved.
  bool MeantToFall() const {
    if (objective_ != Objective::kUnknown) return objective_ == Objective::kMinimize;
    return trend_.best() >= 0 && (trend_.first() > kStartNearZero || has_halved());
  }

  bool has_halved() const { return trend_.best() > 0 && trend_.progress() > trend_.best(); }

  // A policy's loss is zero but for rounding.
  bool IsRounding() const { return !MeantToFall() && std::fabs(trend_.latest()) < kStartNearZero; }

  // A loss that is not meant to fall may drift anywhere, but it does not jump and stay.
  bool Counts() const {
    if (MeantToFall()) return true;
    if (objective_ == Objective::kOther) return false;
    const double growth = trend_.level() / std::max(std::fabs(trend_.first()), 1.0);
    if (objective_ == Objective::kMoving) return growth > kBlownUpIfMoving;
    if (growth > kBlownUp) return true;
    return trend_.level() - trend_.best() > kLeastJump &&
           jump_.lasted_from(trend_.points().front().sequence);
  }

  const Objective configured_;
  Objective objective_;
  LossTrend trend_;
  LossJump jump_;
  LastingRise rise_;
  Departure departure_;
  BadStart start_;
  Runaway runaway_;
  BatchShare batch_;
  bool diverged_ = false;
  std::optional<double> inherited_;  // The best level before an earlier attempt diverged.
};

}  // namespace

RuleEntry LossEntry() { return {Make<LossRule>, {kMargin, kDivergenceSteps}}; }

}  // namespace gradwatch::daemon
