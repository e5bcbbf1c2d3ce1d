// update_spike (warning): Adam's update of a weight jumps, or its second moment is out of date.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kSurpriseLimit{"update_surprise_limit", 2.3, 1};

class UpdateSpikeRule final : public Rule {
 public:
  explicit UpdateSpikeRule(const Settings& settings)
      : settings_(settings), surprise_limit_(settings[kSurpriseLimit]) {}

  std::string_view name() const override { return "update_spike"; }
  int64_t clear_steps() const override { return kClearReadings; }
  int64_t reach() const override { return last_reading_ ? last_reading_->sequence : kNoReach; }

  Answer Check(const ClosedStep& step) override {
    if (step.updates.empty() || step.previous_applied == Applied::kNo) return Unknown{};
    pasts_.resize(step.roster->tensors().size());
    const Update* worst = nullptr;
    double usual = 0;
    update_ = surprise_ = relative_ = std::nullopt;
    for (const Update& each : step.updates) {
      const double update = each.sums.update_rms();
      const double surprise = each.sums.surprise_rms();
      if (each.sums.count < kFewestElements || !std::isfinite(update + surprise)) continue;
      update_ = std::max(update_.value_or(0), update);
      surprise_ = std::max(surprise_.value_or(0), surprise);
      relative_ = std::max(relative_.value_or(0), each.sums.relative());
      Past& past = pasts_[each.tensor];
      if (Jumps(past, update, surprise) &&
          (worst == nullptr || update > worst->sums.update_rms()) &&
          !settings_.Silences(step.roster->tensors()[each.tensor].name)) {
        worst = &each;
        usual = past.update;
      }
      past = {std::min(past.readings + 1, kReadingsToKnow), std::max(update, kFade * past.update),
              std::max(surprise, kFade * past.surprise)};
    }
    if (!update_) return Unknown{};
    const std::optional<Point> calm =
        std::exchange(last_reading_, Point{step.sequence - 1, step.step - 1});
    if (worst == nullptr) {
      if (++clear_ >= kClearReadings) spike_.reset();
      return Clear{};
    }
    clear_ = 0;
    if (!spike_) spike_ = Describe(step, *worst, usual, calm);
    return *spike_;
  }

  std::vector<Measure> measures() const override {
    return {{"update_rms_max", "The largest RMS of Adam's update, before the rate.", update_},
            {"update_relative_max", "The largest share by which a step moved a weight.", relative_},
            {"update_surprise_max", "The largest RMS of a gradient over Adam's scale.", surprise_}};
  }

 private:
  // A few elements may jump by chance.
  static constexpr int64_t kFewestElements = 1000;
  static constexpr int kReadingsToKnow = 3;
  static constexpr uint64_t kClearReadings = 3;
  static constexpr double kFade = 0.95;

  // Peaks that fade.
  struct Past {
    int readings = 0;
    double update = 0;
    double surprise = 0;
  };

  // One hard batch surprises too, but only gradients that stay large lift the update itself.
  bool Jumps(const Past& past, double update, double surprise) const {
    if (past.readings < kReadingsToKnow || past.update == 0) return false;
    const bool stale = surprise > surprise_limit_ && surprise > 2 * past.surprise;
    return update > 2 * past.update && (stale || update > 0.75);
  }

  static Finding Describe(const ClosedStep& step, const Update& update, double usual,
                          std::optional<Point> calm) {
    const std::string& name = step.roster->tensors()[update.tensor].name;
    return {.kind = IncidentKind::kUpdateSpike,
            .severity = Severity::kWarning,
            .first = {step.sequence - 1, step.step - 1},
            .before = calm,
            .origin = {.tensor = name},
            .began = "in the update of " + Quoted(name),
            .evidence = absl::StrCat(
                "Adam's update had an RMS of ", Number(update.sums.update_rms()),
                ", and had been at most ", Number(usual), "; the gradient was ",
                Number(update.sums.surprise_rms()), " times the size that Adam expected"),
            .advice =
                "expect a loss spike; if these recur, lower beta2 or the learning rate, or "
                "clip the update"};
  }

  const Settings& settings_;
  const double surprise_limit_;
  std::vector<Past> pasts_;
  std::optional<Point> last_reading_;
  std::optional<Finding> spike_;
  uint64_t clear_ = 0;
  std::optional<double> update_, surprise_, relative_;
};

}  // namespace

RuleEntry UpdateSpikeEntry() { return {Make<UpdateSpikeRule>, {kSurpriseLimit}}; }

}  // namespace gradwatch::daemon
