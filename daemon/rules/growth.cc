#include "daemon/rules/growth.h"

#include <algorithm>

namespace gradwatch::daemon {
namespace {

// A size that has not grown by a quarter in this many steps is the new normal.
constexpr int64_t kSettledSteps = 2000;

}  // namespace

double Growth::Bar(const Track& track) const {
  return std::max(limits_.large, limits_.factor * track.past);
}

void Growth::Follow(const ClosedStep& step, const Size& size) {
  Track& track = tracks_[size.tensor];
  if (track.past < 0) {
    track = {size.value, size.value, step.sequence, size.value, PointOf(step)};
    if (recalled_ && recalled_->origin.tensor == step.roster->tensors()[size.tensor].name) {
      track.past = recalled_->baseline.value_or(size.value);
      track.over = limits_.readings;
      episode_ = {size.tensor, recalled_->latest, track.past, 0, recalled_->crossed.value_or(0)};
      recalled_.reset();
    }
  }
  if (size.value > 1.25 * track.high) {
    track.high = size.value;
    track.high_at = step.sequence;
  } else if (track.over > 0 && step.sequence > track.high_at + kSettledSteps) {
    track.past = track.next_past = size.value;
  }
  const double bar = Bar(track);
  if (size.value <= std::max(bar / 8, 2 * track.past)) {
    track.usual = PointOf(step);
    track.high = 0;
  }
  const bool over = size.value > (track.over < limits_.readings ? bar : bar / 2);
  if (over && track.over == 0) track.crossed = step.sequence;
  track.over = over ? std::min(track.over + 1, limits_.readings) : 0;
  if (!over && step.sequence - track.turned >= limits_.memory) {
    track.past = std::exchange(track.next_past, size.value);
    track.turned = step.sequence;
  }
  track.size = size.value;
}

Answer Growth::Add(const ClosedStep& step, std::span<const Size> sizes) {
  tracks_.resize(step.roster->tensors().size());
  const Track* worst = nullptr;
  bool rising = false;
  largest_ = 0;
  reach_ = Rule::kNoReach;
  for (const Size& size : sizes) {
    Follow(step, size);
    const Track& track = tracks_[size.tensor];
    largest_ = std::max(*largest_, size.value);
    rising |= track.over > 0;
    reach_ = std::min(reach_, track.usual.sequence - 1);
    if (track.over == limits_.readings && (worst == nullptr || track.size > worst->size)) {
      worst = &track;
    }
  }
  if (worst == nullptr) {
    // A tensor that was not read, as when its layer was dropped, may be as large as ever.
    if (episode_ && tracks_[episode_->tensor].over > 0) return Unknown{};
    if (rising) return Unknown{};
    if (++clear_ >= limits_.readings) episode_.reset();
    return Clear{};
  }
  if (!episode_) {
    // A block passes its growth on to those after it, so the first that shows it is the source.
    const Size& source = *std::ranges::find_if(sizes, [&](const Size& size) {
      return size.value >= worst->size / 2 && size.value >= Bar(tracks_[size.tensor]) / 2;
    });
    episode_ = {source.tensor, tracks_[source.tensor].usual, tracks_[source.tensor].past, 0,
                worst->crossed};
  }
  clear_ = 0;
  episode_->now = tracks_[episode_->tensor].size;
  return Finding{
      .severity = Severity::kWarning,
      .first = episode_->first,
      // A forward pass shows the weights that the step before it left.
      .before = PointBefore(episode_->first),
      .baseline = episode_->from,
      .origin = {.phase = Phase::kForward, .tensor = step.roster->tensors()[episode_->tensor].name},
      .crossed = episode_->crossed};
}

}  // namespace gradwatch::daemon
