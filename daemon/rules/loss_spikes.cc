#include "daemon/rules/loss_spikes.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

constexpr int64_t kLossesForBaseline = 20;

constexpr size_t kRaisedBlocks = 3;
constexpr size_t kFewestCalmBlocks = 6;
constexpr size_t kMostBlocks = 24;    // A rise that lasts this long is the new normal.
constexpr double kQuietNoise = 0.01;  // A share of the level.
constexpr double kLeastRise = 0.004;  // A share of the level.

// How far above its median a loss must be to be far outside its range. A falling loss has a wide
// range above it, which says nothing of its noise, so the last steps' range counts if narrower.
double JumpBar(const LossTrend& trend) {
  const double lately =
      std::max(trend.last_few().Quantile(1) - trend.level(), 2 * trend.changes().High());
  const double range = trend.recent().High() - trend.recent().Median();
  return 5 * std::max(std::min(range, lately), trend.noise());
}

}  // namespace

std::optional<Finding> LossJump::Check(const LossTrend& trend, Point at, double loss,
                                       double batch) {
  if (trend.age() < kLossesForBaseline) return std::nullopt;
  const double usual = trend.recent().Median();
  const double least = std::max(0.1 * std::fabs(usual), 0.05 * trend.progress());
  const bool ongoing = spike_ && at.sequence < last_ + Rule::kClearSteps;
  if (loss - usual <= least || batch * (loss - usual) <= (ongoing ? bar_ / 2 : JumpBar(trend))) {
    return std::nullopt;
  }
  if (!ongoing) {
    bar_ = JumpBar(trend);
    peak_ = loss;
    spike_ = {
        .kind = IncidentKind::kLossSpike,
        .severity = Severity::kWarning,
        .first = at,
        // A step's loss shows the weights that the step before it left.
        .before = trend.points()[trend.points().size() - 2],
        .harmful = true,
        .baseline = usual,
        .began =
            absl::StrCat("at step ", at.step, ", when the loss jumped from about ", Number(usual)),
        .advice =
            "nothing if the loss comes back down; if such spikes keep coming, check their batches"};
  }
  last_ = at.sequence;
  peak_ = std::max(peak_, loss);
  spike_->evidence = "the loss peaked at " + Number(peak_);
  return spike_;
}

std::optional<Finding> LastingRise::Check(const LossTrend& trend) {
  if (trend.age() % LossTrend::kLevelSteps == 0) {
    blocks_.push_back({trend.points().front(), trend.level(), trend.noise()});
    if (blocks_.size() > kMostBlocks) blocks_.pop_front();
    Judge();
  }
  return rise_;
}

int64_t LastingRise::reach() const {
  // The blocks that a later look could take for the last calm one.
  const size_t first =
      std::max(blocks_.size(), kFewestCalmBlocks + kRaisedBlocks) - kRaisedBlocks - 1;
  for (size_t i = first; i < blocks_.size(); ++i) {
    const double usual = std::max(blocks_[i].level, blocks_[i - 1].level);
    if (blocks_[i].noise <= kQuietNoise * std::fabs(usual)) return blocks_[i].first.sequence;
  }
  return Rule::kNoReach;
}

void LastingRise::Judge() {
  const double level = blocks_.back().level;
  if (rise_) {
    if (level < *rise_->baseline + bar_ / 2 || ++lasted_ == kMostBlocks) rise_.reset();
    return;
  }
  // The block before the raised ones may hold the start of the rise.
  if (blocks_.size() <= kFewestCalmBlocks + kRaisedBlocks) return;
  const auto raised = blocks_.end() - kRaisedBlocks;
  const auto calm = raised - 2;
  const double usual = std::max(calm->level, (calm - 1)->level);
  if (calm->noise > kQuietNoise * std::fabs(usual)) return;
  // Batches that follow one another are alike, so the level wanders more than its noise explains.
  double wander = 0;
  for (auto block = blocks_.begin(); block != calm; ++block) {
    for (auto later = block + 1; later <= calm; ++later) {
      wander = std::max(wander, later->level - block->level);
    }
  }
  bar_ = std::max({1.5 * calm->noise, 1.5 * wander, kLeastRise * std::fabs(usual)});
  const auto [low, high] = std::ranges::minmax_element(raised, blocks_.end(), {}, &Block::level);
  if (low->level <= usual + bar_) return;
  lasted_ = 0;
  const Point first = ((raised - 1)->level > usual + bar_ ? raised - 1 : raised)->first;
  rise_ = {.kind = IncidentKind::kLossSpike,
           .severity = Severity::kWarning,
           .first = first,
           .before = calm->first,
           .harmful = true,
           .baseline = usual,
           .began = "around that step, when the loss rose a little and did not come back",
           .evidence = absl::StrFormat(
               "the loss was steady at %.4g, rose to %.4g, and is still at %.4g; its noise is %.2g",
               usual, high->level, level, calm->noise),
           .advice =
               "see whether the data or the learning rate changed there, and compare "
               "evaluations from before and after"};
}

}  // namespace gradwatch::daemon
