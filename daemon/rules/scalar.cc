// scalar: one of the job's own numbers breaks a rule of the config file. If that rule is critical,
// the weights count as harmed from when the number began to move.
#include <cmath>
#include <deque>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/names.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kScalarReadings = 64;
constexpr size_t kReadingsForJump = 5;
constexpr int64_t kStepsForScalar = 100;  // After which one that has not come is mentioned.

// One scalar's recent readings that broke no rule.
class ScalarPast {
 public:
  void Add(Point at, double value) {
    readings_.push_back({at, value});
    if (readings_.size() > kScalarReadings) readings_.pop_front();
    values_.Add(value);
  }

  std::optional<double> usual() const {
    return readings_.size() >= kReadingsForJump ? std::optional(values_.Median()) : std::nullopt;
  }
  bool Spans(double value) const {
    return !readings_.empty() && value >= values_.Quantile(0) && value <= values_.Quantile(1);
  }
  int64_t reach() const {
    return readings_.empty() ? Rule::kNoReach : readings_.front().at.sequence - 1;
  }

  // Sets `first` and `before` for the move that has ended in `value`.
  void Date(Point now, double value, Finding& finding) const {
    finding.first = now;
    if (readings_.empty()) return;
    const double usual = values_.Median();
    const auto progress = [&](size_t i) { return (readings_[i].value - usual) / (value - usual); };
    size_t calm = readings_.size() - 1;
    while (calm > 0 && progress(calm) > 0.1) --calm;
    while (calm > 0 && progress(calm) - progress(calm - 1) > 0.02) --calm;
    if (calm + 1 < readings_.size()) finding.first = readings_[calm + 1].at;
    // A logged value may be a mean since the reading before, and hide the move's start.
    finding.before = calm > 0 ? readings_[calm - 1].at : PointBefore(readings_[calm].at);
  }

 private:
  struct Value {
    Point at;
    double value;
  };

  std::deque<Value> readings_;
  Window values_{kScalarReadings};
};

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
    steps_ += step.sequence >= 0 ? 1 : 0;
    bool read = false;
    bool broken = false;
    for (const auto& [name, value, earlier] : step.scalars) {
      if (known_.size() < kMaxScalars) known_.insert(name);
      if (name != limit_.name && !MatchesGlob(limit_.name, name)) continue;
      if (!std::isfinite(value) || (pasts_.size() == kMaxScalars && !pasts_.contains(name)))
        continue;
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
                 ? "none of its values has been finite"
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
      past.Add(at, value);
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
                                    : "find what moved it: gradwatch export --scalars"};
      past.Date(at, value, *episode_);
      episode_->began = absl::StrCat("around step ", episode_->first.step, ", in the job's scalar ",
                                     Quoted(name));
      episode_->evidence =
          absl::StrCat("at step ", at.step, " it was ", Number(value), ", ", breach,
                       usual ? "; it had been about " + Number(*usual) : "");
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
  std::set<std::string> breaking_;  // At their latest reading.
  std::optional<Finding> episode_;
  int64_t clear_ = 0;
  std::optional<Point> previous_;

  std::set<std::string> known_;
  int64_t steps_ = 0;
  bool has_first_rank_ = false;  // Only that rank gives a trainer's scalars.
  bool has_told_ = false;
  std::string unseen_;
};

}  // namespace

std::unique_ptr<Rule> MakeScalarRule(const ScalarLimit& limit) {
  return std::make_unique<ScalarRule>(limit);
}

}  // namespace gradwatch::daemon
