#include "daemon/rules/stillness.h"

#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gradwatch::daemon {
namespace {

// Gradients are looked at in one of this many steps, which is enough to tell that they come.
constexpr int64_t kPushStride = 5;
constexpr int kPushesToMove = 10;
// A weight counts as trained for this many steps after its last gradient.
constexpr int64_t kStepsTrained = 50;
// Of the job's norm. A gradient below this may be rounding noise, as a key's bias's is.
constexpr double kNegligible = 1e-5;
// Of a 16-bit weight's elements. If so many stay as they are, its updates round away.
constexpr double kMostElements = 0.75;

}  // namespace

bool Stillness::Add(const ClosedStep& step) {
  if (step.ranks.empty() || step.partial || !step.finished) return false;
  weights_.resize(step.roster->tensors().size());
  if (step.learning_rate != 0.0) {
    zero_rate_since_.reset();
  } else if (!zero_rate_since_) {
    zero_rate_since_ = PointOf(step);
  }
  const bool obstacles = NoteObstacles(step);
  const bool whole = NoteReadings(step);
  const bool readings = NoteSamples(step) || whole;
  if (step.sequence % kPushStride == 0) NotePushes(step);
  if (obstacles || readings) Judge(step);
  return obstacles || readings;
}

void Stillness::NotePushes(const ClosedStep& step) {
  if (step.overflow() || step.previous_applied == Applied::kNo || !step.grad_norm) return;
  for (const Observation& seen : step.tensors) {
    if (step.roster->tensors()[seen.tensor].kind != Kind::kGrad ||
        seen.summary.norm() <= kNegligible * *step.grad_norm) {
      continue;
    }
    Weight& weight = weights_[seen.tensor];
    weight.pushes = std::min(weight.pushes + 1, kPushesToMove);
    weight.pushed = step.sequence;
    if (10 * seen.summary.zeros > seen.summary.count) continue;
    weight.firm_pushes = std::min(weight.firm_pushes + 1, kPushesToMove);
    weight.gradient_rms = seen.summary.rms();
  }
}

bool Stillness::NoteObstacles(const ClosedStep& step) {
  std::vector<Cause> causes;
  std::vector<bool> indirect;
  for (const auto& [rank, record] : step.ranks) {
    if (!record.obstacles) continue;
    causes.resize(weights_.size());
    indirect.resize(weights_.size());
    const auto& places = rank->places;
    for (const uint32_t id : record.obstacles->indirect) indirect[places[id].tensor] = true;
    for (const uint32_t id : record.obstacles->zero_rate) {
      causes[places[id].tensor] = Cause::kZeroRate;
    }
    for (const uint32_t id : record.obstacles->no_optimizer) {
      causes[places[id].tensor] = Cause::kNoOptimizer;
    }
  }
  for (size_t i = 0; i < causes.size(); ++i) {
    Weight& weight = weights_[i];
    weight.direct = !indirect[i];
    if (std::exchange(weight.obstacle, causes[i]) == causes[i]) continue;
    weight.obstacle_since = PointOf(step);
    weight.moves_anyway = false;
    // The obstacle has gone. The weight could not move before, and has had no time to move since.
    if (causes[i] == Cause::kUnknown) {
      weight = {.dtype = weight.dtype, .direct = weight.direct, .rms = weight.rms};
    }
  }
  return !causes.empty();
}

bool Stillness::NoteReadings(const ClosedStep& step) {
  if (step.overflow() || !step.Has(Kind::kParam)) return false;
  for (const Observation& seen : step.tensors) {
    const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
    if (tensor.kind != Kind::kParam) continue;
    const std::optional<uint32_t> gradient = step.roster->Find(Kind::kGrad, tensor.name);
    if (!gradient) continue;
    Weight& weight = weights_[*gradient];
    weight.dtype = seen.dtype;
    weight.rms = seen.summary.rms();
    weight.has_small_elements = seen.summary.std >= std::fabs(seen.summary.mean);
    compared_ |= weight.fingerprint.has_value();
    const bool same = weight.fingerprint == seen.summary.fingerprint;
    weight.unmoved = same && weight.pushes == kPushesToMove;
    if (same) continue;
    weight.moves_anyway =
        weight.fingerprint && weight.obstacle_since.sequence <= weight.read.sequence;
    weight.fingerprint = seen.summary.fingerprint;
    weight.read = PointOf(step);
    weight.pushes = 0;
  }
  return true;
}

bool Stillness::NoteSamples(const ClosedStep& step) {
  if (step.overflow() || !step.Has(Kind::kWeightChange)) return false;
  for (const Observation& seen : step.tensors) {
    const TensorInfo& tensor = step.roster->tensors()[seen.tensor];
    if (tensor.kind != Kind::kWeightChange || seen.summary.count == 0) continue;
    const std::optional<uint32_t> gradient = step.roster->Find(Kind::kGrad, tensor.name);
    if (!gradient) continue;
    Weight& weight = weights_[*gradient];
    const bool was_wholly_still = weight.unmoved_share == 1;
    weight.unmoved_share =
        static_cast<double>(seen.summary.zeros) / static_cast<double>(seen.summary.count);
    weight.unmoved &= weight.unmoved_share == 1;
    if (weight.unmoved_share >= (SizeOf(weight.dtype) < 4 ? kMostElements : 1)) {
      weight.sampled_still = weight.sampled_still.value_or(sampled_);
      weight.should_have_moved |= ShouldHaveMoved(weight, step, seen.summary.count);
      continue;
    }
    if (weight.sampled_still && was_wholly_still) {
      weight.longest_rest =
          std::max(weight.longest_rest, step.sequence - weight.sampled_still->sequence);
    }
    weight.sampled_still.reset();
    weight.should_have_moved = false;
    weight.firm_pushes = 0;
  }
  sampled_ = PointOf(step);
  sampled_rate_ = step.learning_rate.value_or(0);
  highest_rate_ = std::max(highest_rate_, sampled_rate_);
  return compared_ = true;
}

// This test needs a known rate, since a few steps say little of a loop whose updates are not seen.
bool Stillness::ShouldHaveMoved(const Weight& weight, const ClosedStep& step,
                                int64_t samples) const {
  const double rate = step.learning_rate.value_or(0);
  if (weight.firm_pushes < 2 ||
      step.sequence - weight.sampled_still->sequence <= 2 * weight.longest_rest) {
    return false;
  }
  if (SizeOf(weight.dtype) < 4) {  // At either end of a schedule, updates round away.
    return weight.direct && rate > highest_rate_ / 10 && rate <= sampled_rate_;
  }
  constexpr double kAboveRounding = 1e-6;
  const double least = weight.rms / static_cast<double>(weight.has_small_elements ? samples : 1);
  return rate * std::min(weight.gradient_rms, 1.0) > kAboveRounding * least;
}

void Stillness::Judge(const ClosedStep& step) {
  still_.clear();
  trained_ = 0;
  // If nothing moves, and some weights should have, then the rest need no proof.
  const bool none_moves =
      std::ranges::all_of(weights_,
                          [&](const Weight& weight) {
                            return weight.pushed + kStepsTrained < step.sequence ||
                                   weight.unmoved_share == 1;
                          }) &&
      std::ranges::any_of(weights_, &Weight::should_have_moved);
  for (uint32_t id = 0; id < weights_.size(); ++id) {
    const Weight& weight = weights_[id];
    if (weight.pushed + kStepsTrained < step.sequence) {
      continue;
    }
    ++trained_;
    Still still{id, weight.obstacle_since, weight.obstacle, weight.dtype, false};
    const bool by_sample = weight.sampled_still && (weight.should_have_moved || none_moves);
    if (weight.obstacle != Cause::kUnknown && !weight.moves_anyway) {
      const bool is_sure = by_sample && weight.obstacle != Cause::kZeroRate;
      if (!is_sure && static_cast<double>(step.sequence - still.since.sequence) < patience_)
        continue;
    } else if (weight.unmoved || by_sample) {
      const bool narrow = SizeOf(weight.dtype) < 4;
      still.since = by_sample ? *weight.sampled_still : weight.read;
      still.share = weight.unmoved ? 1 : weight.unmoved_share;
      still.cause = narrow ? Cause::kRounding : Cause::kUnknown;
      still.excused = narrow && !weight.direct;
      if (zero_rate_since_ && zero_rate_since_->sequence <= weight.read.sequence) {
        still.cause = Cause::kZeroRate;
      }
    } else {
      continue;
    }
    if (still.cause == Cause::kZeroRate && zero_rate_since_ &&
        zero_rate_since_->sequence < still.since.sequence) {
      still.since = *zero_rate_since_;
    }
    still_.push_back(still);
  }
}

std::string Stillness::Reason(const Still& still) {
  switch (still.cause) {
    case Cause::kNoOptimizer:
      return "no optimizer holds it";
    case Cause::kZeroRate:
      return "the learning rate is zero";
    case Cause::kRounding:
      return absl::StrCat(
          "updates are too small for ", std::string(NameOf(still.dtype)), ", and round away",
          still.share == 1
              ? ""
              : absl::StrCat(" in ", std::lround(100 * still.share), "% of its elements"));
    default:
      return "the optimizer's updates do not reach it, or are too small";
  }
}

std::string Stillness::Cure(const Still& still) {
  switch (still.cause) {
    case Cause::kNoOptimizer:
      return "build the optimizer after the model's last change, or use add_param_group";
    case Cause::kZeroRate:
      return "check the schedule, which may have run out or may step too seldom, and each group's "
             "rate";
    case Cause::kRounding:
      return "keep fp32 master weights, and compute in 16 bits under autocast";
    default:
      return "check that the optimizer was built from this model's parameters, that its rate is "
             "not tiny, and that its state is finite";
  }
}

}  // namespace gradwatch::daemon
