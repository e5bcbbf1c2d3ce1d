// scalar: one of the job's own numbers breaks a rule of the config file. If that rule is critical,
// the weights count as harmed from when the number began to move.
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/names.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/scalar_past.h"

namespace gradwatch::daemon {
namespace {

// After this many steps, a scalar that has not come is mentioned in the log.
constexpr int64_t kStepsForScalar = 100;

class ScalarRule final : public Rule {
 public:
  explicit ScalarRule(const ScalarLimit& limit)
      : limit_(limit),
        name_(absl::StrCat("scalar ", limit.name, " ", limit.above.value_or(NAN), " ",
                           limit.below.value_or(NAN), " ", limit.jump.value_or(NAN), " ",
                           std::string(NameOf(limit.severity)))) {}

  std::string_view name() const override { return name_; }

  int64_t reach() const override {
    int64_t reach = kNoReach;
    for (const auto& [name, past] : pasts_) reach = std::min(reach, past.reach());
    return limit_.severity == Severity::kCritical ? reach : kNoReach;
  }

  void Inherit(const Incident& harm) override { Recall(harm); }
  void Recall(const Incident& open) override {
    if (open.baseline) recalled_[open.origin.tensor] = *open.baseline;
  }

  Answer Check(const ClosedStep& step) override {
    has_first_rank_ |= step.sequence >= 0 && !step.ranks.empty() && step.ranks[0].rank->number == 0;
    steps_ += step.sequence >= 0 && step.finished ? 1 : 0;
    bool read = false;
    bool broken = false;
    for (const auto& [name, value, earlier] : step.scalars) {
      if (known_.size() < kMaxScalars) known_.insert(name);
      if (name != limit_.name && !MatchesGlob(limit_.name, name)) continue;
      if (std::isnan(value) || (pasts_.size() == kMaxScalars && !pasts_.contains(name))) continue;
      read = true;
      broken |= Judge(name, earlier && previous_ ? *previous_ : PointOf(step), value);
    }
    previous_ = PointOf(step);
    if (broken) {
      clear_ = 0;
      return *episode_;
    }
    if (!read || !breaking_.empty()) return Unknown{};
    if (++clear_ >= clear_steps()) episode_.reset();
    return Clear{};
  }

  std::string TakeNotice(bool ended) override {
    if (!pasts_.empty() || !has_first_rank_ || (!ended && steps_ < kStepsForScalar)) return "";
    const auto why = [&] {
      return known_.contains(limit_.name)
                 ? "all of its values have been NaN"
                 : NoSuch("scalar", limit_.name, {known_.begin(), known_.end()});
    };
    if (ended) unseen_ = absl::StrCat("the rule on ", Quoted(limit_.name), ": ", why());
    if (std::exchange(has_told_, true)) return "";
    return absl::StrCat("the rule on ", Quoted(limit_.name), " has judged nothing in ",
                        Counted(steps_, "step"), ": ", why());
  }

  std::string_view unseen() const override { return unseen_; }

 private:
  // Returns whether the value breaks the rule.
  bool Judge(const std::string& name, Point at, double value) {
    ScalarPast& past = pasts_[name];
    const auto recalled = recalled_.find(name);
    const bool is_recalled = recalled != recalled_.end();
    const std::optional<double> usual = is_recalled ? recalled->second : past.usual();
    const std::string breach =
        BreachOf(value, is_recalled || !past.Spans(value) ? usual : std::nullopt);
    if (breach.empty()) {
      if (std::isfinite(value)) past.Add(at, value, limit_);
      breaking_.erase(name);
      if (is_recalled && at.sequence >= 0 && ++recalled_clear_ >= clear_steps()) recalled_.clear();
      return false;
    }
    breaking_.insert(name);
    recalled_clear_ = 0;
    if (!episode_) {
      const bool harmful = limit_.severity == Severity::kCritical;
      episode_ = {.kind = IncidentKind::kScalar,
                  .severity = limit_.severity,
                  .harmful = harmful,
                  .needs_restart = harmful,
                  .baseline = usual,
                  .origin = {.tensor = name},
                  .advice = harmful ? "once you know what moved it"
                                    : "find what moved it; the page charts it"};
      const std::optional<double> level = past.Date(at, value, *episode_);
      episode_->began = absl::StrCat("around step ", episode_->first.step, ", in the job's scalar ",
                                     Quoted(name));
      episode_->evidence =
          absl::StrCat("at step ", at.step, " it was ", Number(value), ", ", breach,
                       usual ? "; it had been about " + Number(is_recalled ? *usual : *level) : "");
    }
    return true;
  }

  std::string BreachOf(double value, std::optional<double> usual) const {
    if (limit_.above && value > *limit_.above) return "above the limit of " + Number(*limit_.above);
    if (limit_.below && value < *limit_.below) return "below the limit of " + Number(*limit_.below);
    if (!limit_.jump || usual.value_or(0) == 0) return "";
    const double ratio = std::fabs(value / *usual);
    if (ratio <= *limit_.jump && ratio * *limit_.jump >= 1) return "";
    return absl::StrCat("a jump by more than the factor ", Number(*limit_.jump));
  }

  const ScalarLimit& limit_;
  const std::string name_;
  std::map<std::string, ScalarPast> pasts_;
  std::map<std::string, double> recalled_;  // What was usual before an incident that is still open.
  int64_t recalled_clear_ = 0;
  std::set<std::string> breaking_;  // The scalars whose latest reading broke the rule.
  std::optional<Finding> episode_;
  int64_t clear_ = 0;
  std::optional<Point> previous_;

  std::set<std::string> known_;
  int64_t steps_ = 0;
  bool has_first_rank_ = false;  // Only rank 0 gives a trainer's scalars.
  bool has_told_ = false;
  std::string unseen_;
};

}  // namespace

std::unique_ptr<Rule> MakeScalarRule(const ScalarLimit& limit) {
  return std::make_unique<ScalarRule>(limit);
}

}  // namespace gradwatch::daemon
