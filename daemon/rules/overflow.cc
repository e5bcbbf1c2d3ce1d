// overflow: a non-finite loss, gradient or parameter.
//   info      while a loss scaler or the guard skips the step and training goes on
//   warning   for a lone bad loss with finite gradients, and for gradients that the job repairs
//   critical  otherwise
#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// This many bad losses in a row do not count as "lone".
constexpr uint64_t kLoneLosses = 3;
// This many skipped steps in a row, without the loss scale falling, do not count as "training goes
// on".
constexpr uint64_t kHopelessSkips = 20;

// A log may have only the loss.
bool GradientsUnknown(const ClosedStep& step) { return !step.vote && !step.grad_norm; }

std::string Spread(const ClosedStep& step) {
  if (!step.finished && step.bad_parameter) return "to any checkpoint from the job's end";
  if (step.abandoned) return "no further: the loop dropped this batch, which was its last";
  if (!step.finished) return "no further: the process ended in the middle of this step";
  if (GradientsUnknown(step)) return "unknown: there is no gradient norm for this step";
  if (!step.bad_gradient) return "not to the gradients";
  if (!step.vote || step.vote->voters <= 1) return "to the gradients";
  if (step.vote->bad_gradient == step.vote->voters) {
    return step.vote->voters == 2
               ? "to both ranks' gradients"
               : absl::StrCat("to the gradients of all ", step.vote->voters, " ranks");
  }
  return absl::StrCat("to the gradients of ", step.vote->bad_gradient, " of ", step.vote->voters,
                      " ranks");
}

// Whether the forward pass's first bad values were infinities in a model that computes in fp16.
bool OutgrewFp16(const ClosedStep& step) {
  if (step.origin.phase != Phase::kForward || step.origin.basis != Basis::kMade) return false;
  const auto forward = [&](const Observation& seen) {
    return PassOf(step.roster->tensors()[seen.tensor].kind) == Pass::kForward;
  };
  const auto first = std::ranges::find_if(step.tensors, [&](const Observation& seen) {
    return forward(seen) && seen.summary.nan + seen.summary.pos_inf > 0;
  });
  if (first == step.tensors.end()) return false;
  // An infinity may have become NaN inside the block, but then the values before it were large.
  constexpr double kLarge = 1e3;
  return std::any_of(step.tensors.begin(), first + 1, [&](const Observation& seen) {
    return forward(seen) && seen.dtype == DType::kFloat16 &&
           (seen.summary.pos_inf > 0 ||
            (seen.summary.abs_max() > kLarge && seen.summary.abs_max() < 65504));
  });
}

// Whether the job made its bad gradients finite before the optimizer got them.
bool Repaired(const ClosedStep& step) {
  // Each rank's own record is checked, since copies need not be equal.
  const auto is_unrepaired = [](const RankStep& each) {
    return each.record.updated ||
           std::ranges::any_of(each.record.observations, [&](const Observation& seen) {
             return each.rank->catalog[seen.tensor].kind == Kind::kUsedGrad &&
                    seen.summary.nonfinite() > 0;
           });
  };
  return step.bad_gradient && step.Has(Kind::kUsedGrad) &&
         std::ranges::none_of(step.ranks, is_unrepaired);
}

class OverflowRule final : public Rule {
 public:
  std::string_view name() const override { return "overflow"; }
  bool inherits() const override { return false; }
  int64_t reach() const override {
    return reads_weights_ ? SequenceOf(weights_seen_clean_) : kNoReach;
  }

  Answer Check(const ClosedStep& step) override {
    if (!step.finished && step.origin.ranks.empty()) return Unknown{};
    // The last reading of weights that are known to be harmed.
    if (!step.finished && step.bad_parameter && run_ && !run_->harmless()) return Unknown{};
    if (!step.overflow() && step.finished) {
      // A weight that a routine reading found bad stays bad until another reading finds it finite.
      if (run_ && run_->dormant && !step.ReadWeights()) return Describe();
      run_.reset();
    } else {
      // A step that was skipped did no harm, so damage after it is a story of its own.
      const bool ends_repairs = run_ && run_->repaired && step.bad_gradient && !Repaired(step);
      if (!run_ || ((step.bad_parameter || ends_repairs) && run_->harmless())) Begin(step);
      Extend(step);
    }
    if (!step.bad_parameter && step.ReadWeights()) {
      weights_seen_clean_ = previous_;
      reads_weights_ = true;
    }
    before_previous_ = previous_;
    previous_ = PointOf(step);
    NoteUnused(step);
    if (run_) return Describe();
    // A row of a log may have neither.
    return step.loss || step.grad_norm ? Answer(Clear{}) : Unknown{};
  }

  std::optional<Finding> Resolve(Applied applied) override {
    if (!run_ || !run_->last_had_bad_gradient || applied == Applied::kUnknown) return std::nullopt;
    skips_by_hand_ = applied == Applied::kNo && !run_->guarded;
    if (run_->applied != Applied::kYes) run_->applied = applied;
    return Describe();
  }

 private:
  // Bad steps in a row.
  struct Run {
    Finding start;
    std::string spread;
    uint64_t steps = 0;
    uint64_t skips_at_one_scale = 0;
    std::optional<double> loss_scale;
    bool has_backed_off = false;
    bool bad_gradient = false;
    bool last_had_bad_gradient = false;
    bool bad_parameter = false;
    bool repaired = false;
    bool dormant = false;  // A bad weight that has not reached the loss or the gradients.
    bool guarded = false;
    // The loop has skipped a bad step before, and is taken to do so again.
    bool skips_by_hand = false;
    bool finished = true;
    bool abandoned = false;
    bool gradients_unknown = false;
    bool in_fp16 = false;
    Applied applied = Applied::kUnknown;

    bool harmless() const {
      if (gradients_unknown && !guarded && steps >= kLoneLosses) return false;
      return !bad_parameter && applied != Applied::kYes &&
             (guarded || skips_by_hand || !bad_gradient || applied == Applied::kNo);
    }
  };

  void Begin(const ClosedStep& step) {
    run_ = Run{.start = {.first = PointOf(step), .before = previous_, .origin = step.origin},
               .spread = Spread(step),
               .skips_by_hand = skips_by_hand_,
               .in_fp16 = OutgrewFp16(step)};
    if (step.bad_parameter) {
      run_->start.before = WasInUse(step) ? before_previous_ : weights_seen_clean_;
    } else if (step.finished && GradientsUnknown(step) && !step.guarded) {
      run_->start.before = before_previous_;  // It may be the update before that made the loss bad.
    }
  }

  void NoteUnused(const ClosedStep& step) {
    unused_.clear();
    if (step.overflow()) return;
    for (const Observation& seen : step.tensors) {
      if (step.roster->tensors()[seen.tensor].kind != Kind::kGrad) continue;
      if (seen.summary.zeros < seen.summary.count)
        unused_.emplace_back(seen.tensor, seen.summary.zeros);
    }
  }

  // Whether the step before this one would have shown the bad weights, so that its own update must
  // have made them. Elements that it did not use, such as an embedding's rows, may have been bad
  // ever since they were last read.
  bool WasInUse(const ClosedStep& step) const {
    int64_t bad = 0;
    // A NaN in a dense layer always shows, also where dead units leave no gradient.
    bool shows = false;
    for (const Observation& seen : step.tensors) {
      const auto& tensor = step.roster->tensors()[seen.tensor];
      if (tensor.kind == Kind::kParam && tensor.name == step.origin.tensor) {
        bad = seen.summary.nonfinite();
        shows = tensor.dense && seen.summary.nan > 0;
      }
    }
    return bad > 0 && std::ranges::any_of(unused_, [&](const auto& entry) {
             return (shows || entry.second < bad) &&
                    step.roster->tensors()[entry.first].name == step.origin.tensor;
           });
  }

  void Extend(const ClosedStep& step) {
    Run& run = *run_;
    ++run.steps;
    const bool backing_off =
        step.loss_scale && run.loss_scale && *step.loss_scale < *run.loss_scale;
    // The loss_scale rule reports a scale that has fallen to 1 or less.
    const bool collapsed = step.loss_scale && *step.loss_scale <= 1 && run.has_backed_off;
    run.has_backed_off |= backing_off;
    run.skips_at_one_scale = backing_off || collapsed ? 1 : run.skips_at_one_scale + 1;
    run.loss_scale = step.loss_scale;
    const bool repaired = Repaired(step);
    run.repaired |= repaired;
    run.last_had_bad_gradient = step.bad_gradient && !repaired;
    run.bad_gradient |= run.last_had_bad_gradient;
    run.bad_parameter |= step.bad_parameter;
    run.dormant = step.bad_parameter && !step.bad_gradient && !step.bad_loss;
    run.guarded = step.guarded;
    run.finished = step.finished;
    run.abandoned = step.abandoned;
    run.gradients_unknown = !step.abandoned && GradientsUnknown(step);
  }

  Finding Describe() const {
    const Run& run = *run_;
    Finding finding = run.start;
    finding.kind = IncidentKind::kOverflow;
    finding.severity = Severity::kCritical;
    finding.evidence =
        absl::StrCat(run.spread,
                     run.applied == Applied::kYes  ? "; the update was applied"
                     : run.applied == Applied::kNo ? "; the update was skipped"
                                                   : "",
                     run.steps > 1 ? absl::StrCat("; ", run.steps, " bad steps in a row") : "");
    finding.harmful = finding.needs_restart = !run.harmless() || (!run.finished && !run.abandoned);
    if (run.in_fp16 && finding.harmful) {
      // At the first step there is nothing to go back to, and the same would happen again.
      finding.needs_restart = finding.first.sequence > 0;
      finding.advice = absl::StrCat(finding.needs_restart ? "and " : "",
                                    "use bf16: this module's values are too large for fp16");
    }
    if (finding.harmful) return finding;

    if (run.repaired && !run.bad_gradient) {
      if (run.steps < kHopelessSkips) finding.severity = Severity::kWarning;
      finding.advice =
          "the job repaired its gradients, so the weights are not harmed; find the cause";
    } else if (run.abandoned && !run.bad_gradient) {
      finding.severity = Severity::kWarning;
      finding.advice = "this has not harmed the weights; check this batch";
    } else if (!run.bad_gradient) {
      if (run.steps < kLoneLosses) finding.severity = Severity::kWarning;
      finding.advice =
          absl::StrCat(run.gradients_unknown && !run.guarded ? "see whether the loss comes back"
                                                             : "this has not harmed the weights",
                       "; check this batch, which may have no unmasked label");
    } else if (run.guarded && run.skips_at_one_scale < kHopelessSkips) {
      finding.severity = Severity::kInfo;
      finding.advice = "nothing, as long as such steps are skipped and training goes on";
    } else {
      finding.advice = absl::StrCat(run.in_fp16 ? "use bf16" : "fix the cause",
                                    "; the skipped steps have not harmed the weights");
    }
    return finding;
  }

  std::optional<Run> run_;
  std::optional<Point> previous_;
  std::optional<Point> before_previous_;
  std::optional<Point> weights_seen_clean_;
  bool reads_weights_ = false;
  bool skips_by_hand_ = false;  // The last bad gradient was not applied.
  // Of the last step, if it was good: each gradient's id, and how many of its elements were zero.
  std::vector<std::pair<uint32_t, int64_t>> unused_;
};

}  // namespace

RuleEntry OverflowEntry() { return {Make<OverflowRule>}; }

}  // namespace gradwatch::daemon
