// resume_mismatch: an attempt does not go on from where the earlier one was.
//   warning   its weights, optimizer's state or learning rate differ, or its loss has jumped
//   critical  its weights differ, and its loss has jumped; or nothing was loaded, and its loss is
//   up
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {
namespace {

using Match = Change::Match;

constexpr size_t kUsualLosses = 25;
constexpr size_t kFewestLosses = 10;
constexpr size_t kLatestLosses = 5;
constexpr int64_t kCheckedLosses = 2;
// An optimizer's state has the rate, so a lost schedule may only show in the second step.
constexpr int64_t kCheckedRates = 2;
constexpr double kRateTolerance = 0.02;

// Whether the first losses are far above those before the resume.
class LossCheck {
 public:
  explicit LossCheck(const Resumption& resumption) {
    Window losses(kUsualLosses);
    Window latest(kLatestLosses);
    for (const StepRow& step : resumption.before) {
      if (!step.loss || !std::isfinite(*step.loss)) continue;
      losses.Add(*step.loss);
      latest.Add(*step.loss);
    }
    if (latest.size() > 0) lately_ = latest.Quantile(1) + 0.02 * std::fabs(latest.Median());
    if (losses.size() < kFewestLosses) return;
    usual_ = losses.Median();
    margin_ = std::max(0.1 * std::fabs(usual_), 3 * (losses.Quantile(1) - usual_));
    // The earlier attempt may have met the same hard batches.
    for (const StepRow& step : resumption.after) {
      if (step.sequence < kCheckedLosses && step.loss > bar()) margin_ = INFINITY;
    }
  }

  void Add(const StepRow& step) {
    if (step.sequence >= kCheckedLosses || !step.loss || !std::isfinite(*step.loss)) return;
    if (step.sequence == 0) first_ = *step.loss;
    high_ += *step.loss > bar() ? 1 : 0;
    up_ += *step.loss > lately_ ? 1 : 0;
  }

  bool jumped() const { return high_ == kCheckedLosses; }
  // A loss that was falling steeply cannot jump above its recent range.
  bool is_up() const { return up_ == kCheckedLosses; }
  double lately() const { return lately_; }
  double bar() const { return usual_ + margin_; }
  std::string Words() const {
    return absl::StrCat("the loss jumped from about ", Number(usual_), " to ", Number(first_));
  }

 private:
  double usual_ = 0;
  double margin_ = INFINITY;
  double first_ = 0;
  double lately_ = INFINITY;
  int64_t high_ = 0;
  int64_t up_ = 0;
};

// Whether the learning rate goes on as it would have.
class RateCheck {
 public:
  explicit RateCheck(const Resumption& resumption) : resumption_(resumption) {
    std::vector<double> rates;
    for (const StepRow& step : resumption.before) {
      if (step.learning_rate) rates.push_back(*step.learning_rate);
    }
    constexpr size_t kFirstSteps = 5;
    constexpr size_t kLastSteps = 4;
    for (size_t i = 1; i < rates.size(); ++i) {
      restarts_ |= i > kFirstSteps && rates[i] > 2 * rates[i - 1];
      if (i + kLastSteps > rates.size())
        pace_ = std::max(pace_, std::fabs(rates[i] - rates[i - 1]));
    }
    if (rates.size() > 1) previous_ = rates.back();
  }

  void Add(const StepRow& step) {
    if (!step.learning_rate || !previous_ || !words_.empty()) return;
    const double rate = *step.learning_rate;
    const double previous = *std::exchange(previous_, rate);
    // A schedule may well step down here. It does not then climb, as a new warm-up does.
    if (!fall_.empty() && rate > (1 + kRateTolerance) * previous) words_ = fall_;
    fall_.clear();
    if (step.sequence >= kCheckedRates || !words_.empty()) return;
    if (step.sequence == 0) CheckOtherGroups();

    std::vector<double> due = {previous};
    for (const std::vector<double>& rates : resumption_.rates_then) {
      if (step.sequence == 0 && !rates.empty()) due.push_back(rates.front());
    }
    const auto& after = resumption_.after;
    const auto same = std::ranges::find(after, step.sequence, &StepRow::sequence);
    const bool known = same != after.end() && same->learning_rate;
    if (known) due.push_back(*same->learning_rate);
    if (std::ranges::any_of(due, [&](double each) { return Near(each, rate); })) return;
    const std::string words =
        absl::StrCat("the learning rate is ", Number(rate), " at step ", step.step,
                     ", where the schedule had ", Number(due.back()));
    if (known || (rate > previous && !restarts_)) {
      words_ = words;
    } else if (rate < previous) {
      fall_ = words;
    }
  }

  // Empty if the rate goes on as it would have.
  const std::string& words() const { return words_; }

 private:
  bool Near(double due, double rate) const {
    return std::fabs(rate - due) <= kRateTolerance * std::fabs(due) + 3 * pace_;
  }

  // Compares only against a reading at which the first group agrees, since a schedule moves all
  // groups.
  void CheckOtherGroups() {
    const std::vector<double>& now = resumption_.rates_now;
    for (const std::vector<double>& then : resumption_.rates_then) {
      if (now.empty() || then.size() != now.size() || then.front() != now.front()) continue;
      const auto [was, is] = std::ranges::mismatch(then, now, [](double a, double b) {
        return !(std::fabs(a - b) > 5 * kRateTolerance * std::fabs(a));
      });
      if (was == then.end()) return words_.clear();
      words_ = absl::StrCat("the learning rate of group ", was - then.begin(), " is ", Number(*is),
                            ", and was ", Number(*was));
    }
  }

  const Resumption& resumption_;
  std::optional<double> previous_;
  double pace_ = 0;        // How much the rate has lately changed in a step.
  bool restarts_ = false;  // The schedule has jumped up before.
  std::string fall_;
  std::string words_;
};

class ResumeRule final : public Rule {
 public:
  std::string_view name() const override { return "resume"; }

  void Resume(const Resumption& resumption) override {
    resumption_ = resumption;
    loss_.emplace(resumption_);
    rate_.emplace(resumption_);
  }

  void Inherit(const Incident& harm) override { back_at_ = harm.baseline; }
  void Recall(const Incident& open) override { back_at_ = open.baseline; }

  Answer Check(const ClosedStep& step) override {
    if (step.sequence < 0 || !step.finished) return Unknown{};
    if (step.loss && std::isfinite(*step.loss)) losses_.Add(*step.loss);
    if (loss_ && step.sequence <= kCheckedRates) {
      if (step.sequence == 0) first_ = PointOf(step);
      if (step.objective <= Objective::kMinimize) {
        loss_->Add(step);
      }
      rate_->Add(step);
      if (std::optional<Finding> finding = Describe()) {
        if (finding->baseline) back_at_ = finding->baseline;
        return *finding;
      }
    }
    // What the weights had learnt is lost, until the loss is back.
    if (back_at_ && (losses_.size() == 0 || losses_.Median() > *back_at_)) return Unknown{};
    back_at_.reset();
    return Clear{};
  }

 private:
  std::optional<Finding> Describe() const {
    const Change& change = resumption_.change;
    const bool other_weights = change.weights == Match::kDiffers;
    std::vector<std::string> evidence;
    std::vector<std::string> lost;
    if (other_weights) {
      evidence.push_back(
          absl::StrCat("the weights are not those of that step: ", change.differing.size(), " of ",
                       change.compared, " differ, among them ", Quoted(resumption_.tensor)));
      lost.emplace_back("every weight");
    }
    if (change.state == Match::kLost || change.state == Match::kDiffers) {
      evidence.emplace_back(change.state == Match::kLost
                                ? "the optimizer's state was lost"
                                : "the optimizer's state is not that of that step");
      lost.emplace_back("the optimizer's state");
    }
    if (!rate_->words().empty()) {
      evidence.push_back(rate_->words());
      lost.emplace_back("the scheduler's state");
    }
    if (loss_->jumped()) evidence.push_back(loss_->Words());
    if (evidence.empty()) return std::nullopt;

    const bool began_again = other_weights && change.differing.size() == change.compared &&
                             change.state != Match::kSame && change.state != Match::kDiffers &&
                             loss_->is_up();
    const bool critical = began_again || (other_weights && loss_->jumped());
    const double back_at = loss_->jumped() ? loss_->bar() : loss_->lately();
    std::string advice = absl::StrCat(critical ? "once" : "unless this is on purpose, see that",
                                      " the script saves and loads ", absl::StrJoin(lost, " and "));
    if (lost.empty() && change.weights == Match::kSame) {
      evidence.back() += ", though all that was saved is as it was";
      advice = "see what has changed in the code or in the data since that attempt";
    } else if (lost.empty()) {
      advice = "see whether the script loads everything, and whether the code or the data changed";
    }
    return Finding{.kind = IncidentKind::kResumeMismatch,
                   .severity = critical ? Severity::kCritical : Severity::kWarning,
                   .first = first_,
                   .harmful = critical,
                   .needs_restart = critical,
                   .baseline = critical ? std::optional(back_at) : std::nullopt,
                   .origin = {.tensor = other_weights ? resumption_.tensor : ""},
                   .began = absl::StrCat("at the resume from step ", resumption_.step,
                                         " of attempt ", resumption_.attempt),
                   .evidence = absl::StrJoin(evidence, "; "),
                   .advice = advice};
  }

  Resumption resumption_;
  std::optional<LossCheck> loss_;
  std::optional<RateCheck> rate_;
  Point first_;
  Window losses_{kFewestLosses};
  std::optional<double> back_at_;
};

}  // namespace

RuleEntry ResumeEntry() { return {Make<ResumeRule>}; }

}  // namespace gradwatch::daemon
