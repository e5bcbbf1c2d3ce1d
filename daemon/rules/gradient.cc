// One episode of large gradients:
//   grad_spike (warning)       the norm is far outside its own recent range, or passes the limit;
//                              or one tensor's is, while the norm hardly moves
//   grad_explosion (critical)  the norm stays over the limit, or keeps growing by orders of
//                              magnitude in a few steps
#include <cmath>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/batch_share.h"
#include "daemon/rules/rules.h"
#include "daemon/rules/stillness.h"
#include "daemon/rules/window.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kNormLimit{"grad_norm_limit", 1e4};
constexpr Setting kSpikeFactor{"grad_spike_factor", 6, 1};
constexpr Setting kLayerFactor{"layer_spike_factor", 20, 1};

constexpr size_t kRecentSteps = 128;
constexpr size_t kLatestSteps = 25;
constexpr size_t kStepsForBaseline = 10;
constexpr size_t kBumpySteps = 50;
constexpr size_t kYoungSteps = 100;
constexpr int kStepsOverLimit = 3;
// A loss that is summed has large norms, and no harm. So the default limit is at least this many
// times the run's own norms at their calmest.
constexpr double kAboveOwnNorms = 100;
// A climb is a row of steps that each grow by kClimbStep. A climb is an explosion once it has
// lasted kClimbSteps, grown by kClimbTotal, and reached kClimbTotal / 10 times the top of the usual
// range.
constexpr double kClimbStep = 1.5;
constexpr int kClimbSteps = 4;
constexpr double kClimbTotal = 1000;

// Each tensor's norm against its own past. Two running values a tensor, since there are thousands.
class TensorSpikes {
 public:
  struct Spike {
    const TensorInfo* tensor = nullptr;
    double factor = 0;
  };

  // The tensor that is furthest above its usual norm, of those well above their recent peak too.
  Spike Check(const ClosedStep& step, double batch, const Settings& settings) {
    constexpr int kWarmUp = 20;
    constexpr double kAbovePeak = 4;
    Spike worst;
    if (!step.tensors.empty()) pasts_.resize(step.roster->tensors().size());
    for (const Observation& observation : step.tensors) {
      const TensorInfo& tensor = step.roster->tensors()[observation.tensor];
      const double size = tensor.kind == Kind::kGrad ? batch * observation.summary.rms() : 0;
      if (size == 0) continue;
      Past& past = pasts_[observation.tensor];
      if (past.steps >= kWarmUp && size > kAbovePeak * past.peak &&
          size > worst.factor * past.usual && !settings.Silences(tensor.name)) {
        worst = {&tensor, size / past.usual};
      }
      past.steps = std::min(past.steps + 1, kWarmUp);
      const double counted = past.steps < kWarmUp ? size : std::min(size, 3 * past.usual);
      past.usual += (counted - past.usual) / std::min(past.steps, 10);
      past.peak = std::max(size, 0.99 * past.peak);
    }
    return worst;
  }

 private:
  struct Past {
    double usual = 0;
    double peak = 0;
    int steps = 0;
  };
  std::vector<Past> pasts_;
};

// The part of the norm that reaches any weight. Nothing clears the gradient of a weight that no
// optimizer holds, so it grows without end, and does no harm.
class AppliedShare {
 public:
  double Of(const ClosedStep& step) {
    if (stillness_.Add(step)) {
      idle_.clear();
      for (const Stillness::Still& still : stillness_.still()) {
        if (still.cause != Stillness::Cause::kNoOptimizer) continue;
        idle_.resize(step.roster->tensors().size());
        idle_[still.gradient] = true;
      }
    }
    if (idle_.empty()) return 1;
    double applied = 0;
    double all = 0;
    for (const Observation& seen : step.tensors) {
      if (step.roster->tensors()[seen.tensor].kind != Kind::kGrad) continue;
      const double squared = seen.summary.norm() * seen.summary.norm();
      all += squared;
      if (seen.tensor >= idle_.size() || !idle_[seen.tensor]) applied += squared;
    }
    if (applied > 0) latest_ = std::sqrt(applied / all);
    return latest_;
  }

 private:
  Stillness stillness_{0};
  std::vector<bool> idle_;
  double latest_ = 1;  // For the steps in which the gradients are not read one by one.
};

class GradientRule final : public Rule {
 public:
  explicit GradientRule(const Settings& settings)
      : settings_(settings),
        grad_norm_limit_(settings[kNormLimit]),
        grad_spike_factor_(settings[kSpikeFactor]),
        layer_spike_factor_(settings[kLayerFactor]) {}

  std::string_view name() const override { return "gradient"; }
  int64_t reach() const override { return previous_step_ ? SequenceOf(onset_.before) : kNoReach; }

  Answer Check(const ClosedStep& step) override {
    const double share = applied_.Of(step);
    if (!step.grad_norm || !std::isfinite(*step.grad_norm)) return Unknown{};
    const double norm = share * *step.grad_norm;
    const double batch = batch_.Of(step);
    TensorSpikes::Spike tensor = tensors_.Check(step, batch, settings_);
    // Some gradients, such as those of queries and keys, start tiny and come alive all at once.
    if (recent_.size() < kYoungSteps && norm < recent_.Median()) tensor = {};
    Follow(step, norm);

    const bool known = recent_.size() >= kStepsForBaseline && recent_.Median() > 0;
    const bool spike = over_limit_ > 0 || IsOddRow(step, batch * norm) ||
                       (known && batch * norm > grad_spike_factor_ * recent_.Median() &&
                        batch * norm > 2 * recent_.High());
    // An episode lasts until the norm is back, or has become the new normal.
    const bool lingers =
        episode_ && known && norm > 3 * std::max(recent_.Median(), episode_->usual);
    const bool high = spike || lingers || tensor.factor > layer_spike_factor_ || Explodes(norm);
    // A healthy warm-up has a bump now and then.
    const bool bump = !std::exchange(was_high_, high) && recent_.size() < kBumpySteps &&
                      over_limit_ == 0 && norm < 2 * grad_spike_factor_ * recent_.Median();
    const bool found = high && (episode_ || !bump);
    if (found) Extend(step, norm, tensor);
    if (episode_ && step.sequence >= episode_->last + clear_steps()) episode_.reset();
    latest_.Add(norm);
    if (found || !high) recent_.Add(norm);  // A bump must not excuse the step after it.
    return found ? Answer(Describe()) : Clear{};
  }

 private:
  // Where the present rise began.
  struct Onset {
    Point first;
    std::optional<Point> before;
    double norm_before = 0;
    double usual = 0;
    double high = 0;
  };

  struct Episode : Onset {
    int64_t last = 0;
    double peak = 0;
    int64_t peak_step = 0;
    bool exploded = false;
    std::string tensor;
    double tensor_factor = 0;
  };

  void Follow(const ClosedStep& step, double norm) {
    const bool climbs = previous_norm_ > 0 && norm >= kClimbStep * previous_norm_;
    // A rise within the usual range is not the start of anything.
    if (over_limit_ == 0 && (climb_ == 0 || !climbs || previous_norm_ <= onset_.high)) {
      onset_ = {PointOf(step), previous_step_, previous_norm_, recent_.Median(), recent_.High()};
      climb_ = 0;
    }
    climb_ = climbs ? climb_ + 1 : 0;
    // A few first steps may be tiny, as under a warm-up of the loss's weight.
    const double lately = recent_.size() == 0 ? norm : recent_.High();
    calmest_ = recent_.size() <= kStepsForBaseline ? lately : std::min(calmest_, lately);
    const bool by_default = grad_norm_limit_ == kNormLimit.by_default;
    const double limit = std::max(grad_norm_limit_, by_default ? kAboveOwnNorms * calmest_ : 0);
    over_limit_ = norm > limit || (over_limit_ > 0 && norm > limit_) ? over_limit_ + 1 : 0;
    if (over_limit_ <= 1) limit_ = limit;
    previous_norm_ = norm;
    previous_step_ = PointOf(step);
  }

  // The recent steps may include a run's large first norms, or other spikes. A batch row that
  // stands out shows that the spike is no noise, so the norm need only be far above the latest
  // steps.
  bool IsOddRow(const ClosedStep& step, double norm) const {
    return step.spike && step.spike->in_batch() && latest_.size() == kLatestSteps &&
           norm > 2 * std::max(grad_spike_factor_ * latest_.Median(), latest_.Quantile(0.85));
  }

  bool Explodes(double norm) const {
    return over_limit_ >= kStepsOverLimit ||
           (climb_ >= kClimbSteps && norm >= kClimbTotal * onset_.norm_before &&
            norm >= kClimbTotal / 10 * onset_.high);
  }

  void Extend(const ClosedStep& step, double norm, const TensorSpikes::Spike& tensor) {
    if (!episode_) episode_ = Episode{onset_};
    Episode& episode = *episode_;
    episode.last = step.sequence;
    episode.exploded |= Explodes(norm);
    if (norm >= episode.peak) {
      episode.peak = norm;
      episode.peak_step = step.step;
    }
    if (episode.tensor.empty() && tensor.tensor != nullptr) {
      episode.tensor = tensor.tensor->name;
      episode.tensor_factor = tensor.factor;
    }
  }

  Finding Describe() const {
    const Episode& e = *episode_;
    Finding finding{
        .kind = IncidentKind::kGradSpike,
        .severity = Severity::kWarning,
        .first = e.first,
        .before = e.before,
        .harmful = true,
        .origin = {.tensor = e.tensor},
        .began = absl::StrCat("at step ", e.first.step),
        .evidence = absl::StrCat("the gradient norm peaked at ", Number(e.peak), " at step ",
                                 e.peak_step, e.before ? "; it is usually " + Number(e.usual) : ""),
        .advice =
            "nothing if the loss stays down; if such spikes keep coming, check their batches"};
    if (!e.tensor.empty()) {
      absl::StrAppend(&finding.began, ", most of all in ", Quoted(e.tensor));
      finding.evidence = absl::StrCat(Quoted(e.tensor), " had ", Number(e.tensor_factor),
                                      " times its usual gradient; ", finding.evidence);
    }
    if (e.exploded) {
      finding.kind = IncidentKind::kGradExplosion;
      finding.severity = Severity::kCritical;
      finding.needs_restart = true;
      finding.advice = "with a lower learning rate or tighter clipping";
    }
    return finding;
  }

  const Settings& settings_;
  const double grad_norm_limit_;
  const double grad_spike_factor_;
  const double layer_spike_factor_;
  Window recent_{kRecentSteps};
  Window latest_{kLatestSteps};
  TensorSpikes tensors_;
  AppliedShare applied_;
  BatchShare batch_;
  double calmest_ = 0;
  double limit_ = 0;  // The limit at the step in which the norm passed it.
  double previous_norm_ = 0;
  std::optional<Point> previous_step_;
  bool was_high_ = false;
  int climb_ = 0;
  int over_limit_ = 0;
  Onset onset_;
  std::optional<Episode> episode_;
};

}  // namespace

RuleEntry GradientEntry() { return {Make<GradientRule>, {kNormLimit, kSpikeFactor, kLayerFactor}}; }

}  // namespace gradwatch::daemon
