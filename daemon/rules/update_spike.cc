// update_spike (warning): a weight's change jumps, or Adam's update does, because its second
// moment is out of date.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kSurpriseLimit{"update_surprise_limit", 2.3, 1};

// A few elements may jump by chance.
constexpr int64_t kFewestElements = 1000;
constexpr int kReadingsToKnow = 3;

// What the weights themselves show, under any optimizer.
class RealChanges {
 public:
  struct Jump {
    uint32_t tensor;
    double change;
    double peak;
  };

  // The largest jump, if there is any.
  std::optional<Jump> Check(const ClosedStep& step, const Settings& settings) {
    constexpr double kAbovePeak = 5;
    std::optional<Jump> worst;
    largest_.reset();
    pasts_.resize(step.roster->tensors().size());
    for (const auto& seen : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
      const Summary& sample = seen.summary;
      // Few rows of an embedding move in a step, so its sample comes and goes.
      if (tensor.kind != Kind::kWeightChange || sample.count < kFewestElements ||
          sample.nonfinite() > 0 || 2 * sample.zeros > sample.count) {
        continue;
      }
      const double change = sample.rms();
      largest_ = std::max(largest_.value_or(0), change);
      Past& past = pasts_[seen.tensor];
      if (past.readings == kReadingsToKnow && !past.climbs && change > kAbovePeak * past.peak &&
          (!worst || change / past.peak > worst->change / worst->peak) &&
          !settings.Silences(tensor.name)) {
        worst = {seen.tensor, change, past.peak};
      }
      // A weight that began at zero changes by all of its size at first.
      past = {std::min(past.readings + 1, kReadingsToKnow),
              past.readings < 2 ? change : std::max(change, past.peak), change > 2 * past.peak};
    }
    return worst;
  }

  std::optional<double> largest() const { return largest_; }

 private:
  struct Past {
    int readings = 0;
    double peak = 0;
    bool climbs = false;  // As in a warm-up.
  };
  std::vector<Past> pasts_;
  std::optional<double> largest_;
};

class UpdateSpikeRule final : public Rule {
 public:
  explicit UpdateSpikeRule(const Settings& settings)
      : settings_(settings), surprise_limit_(settings[kSurpriseLimit]) {}

  std::string_view name() const override { return "update_spike"; }
  int64_t clear_steps() const override { return kClearReadings; }
  int64_t reach() const override { return last_reading_ ? last_reading_->sequence : kNoReach; }

  Answer Check(const ClosedStep& step) override {
    if (!step.Has(Kind::kUpdate) && !step.Has(Kind::kWeightChange)) return Unknown{};
    const std::vector<double> rates = std::exchange(rates_, step.rates);
    if (step.previous_applied == Applied::kNo) return Unknown{};
    const std::optional<RealChanges::Jump> jump = changes_.Check(step, settings_);
    std::optional<Finding> found = step.updates.empty() ? std::nullopt : CheckAdam(step);
    if (jump && !found) found = JudgeJump(step, *jump, rates);
    if (changes_.largest()) relative_ = changes_.largest();
    if (!found && (step.updates.empty() || !(update_ || changes_.largest()))) return Unknown{};
    const std::optional<Point> calm =
        std::exchange(last_reading_, Point{step.sequence - 1, step.step - 1});
    if (!found) {
      if (++clear_ >= kClearReadings) spike_.reset();
      return Clear{};
    }
    clear_ = 0;
    found->before = calm;
    if (!spike_) spike_ = std::move(found);
    return *spike_;
  }

  std::vector<Measure> measures() const override {
    return {{"update_rms_max", "The largest RMS of Adam's update, before the rate.", update_},
            {"update_relative_max", "The largest share by which a step moved a weight.", relative_},
            {"update_surprise_max", "The largest RMS of a gradient over Adam's scale.", surprise_}};
  }

 private:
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

  std::optional<Finding> CheckAdam(const ClosedStep& step) {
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
    if (worst == nullptr) return std::nullopt;
    return Describe(
        step, worst->tensor,
        absl::StrCat("Adam's update had an RMS of ", Number(worst->sums.update_rms()),
                     ", and had been at most ", Number(usual), "; the gradient was ",
                     Number(worst->sums.surprise_rms()), " times the size that Adam expected"),
        "beta2 or the learning rate");
  }

  // A schedule may raise the rate all at once, to a change of ordinary size.
  static std::optional<Finding> JudgeJump(const ClosedStep& step, const RealChanges::Jump& jump,
                                          const std::vector<double>& rates_before) {
    std::string evidence = absl::StrCat("it changed by ", Number(jump.change),
                                        " of its size in one step; its largest earlier change was ",
                                        Number(jump.peak));
    const auto [was, is] = std::ranges::mismatch(
        rates_before, step.rates, [](double before, double now) { return !(now > 2 * before); });
    if (was != rates_before.end() && is != step.rates.end()) {
      constexpr double kLargestOrdinary = 0.05;
      if (jump.change < kLargestOrdinary) return std::nullopt;
      absl::StrAppend(&evidence, "; the learning rate of group ", was - rates_before.begin(),
                      " rose from ", Number(*was), " to ", Number(*is));
    }
    return Describe(step, jump.tensor, evidence, "the learning rate");
  }

  static Finding Describe(const ClosedStep& step, uint32_t tensor, std::string evidence,
                          const char* lower) {
    const std::string& name = step.roster->tensors()[tensor].name;
    return {.kind = IncidentKind::kUpdateSpike,
            .severity = Severity::kWarning,
            .first = {step.sequence - 1, step.step - 1},
            .origin = {.tensor = name},
            .began = "in the update of " + Quoted(name),
            .evidence = std::move(evidence),
            .advice = absl::StrCat("expect a loss spike; if these recur, lower ", lower,
                                   ", or clip the update")};
  }

  const Settings& settings_;
  const double surprise_limit_;
  std::vector<Past> pasts_;
  std::optional<Point> last_reading_;
  RealChanges changes_;
  std::vector<double> rates_;
  std::optional<Finding> spike_;
  uint64_t clear_ = 0;
  std::optional<double> update_, surprise_, relative_;
};

}  // namespace

RuleEntry UpdateSpikeEntry() { return {Make<UpdateSpikeRule>, {kSurpriseLimit}}; }

}  // namespace gradwatch::daemon
