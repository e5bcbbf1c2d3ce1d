#include "daemon/rules/divergence.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

constexpr int64_t kLevelSteps = LossTrend::kLevelSteps;
// A loss that has made up this share of its rise since the last look is recovering.
constexpr double kRecovery = 0.3;
constexpr int64_t kWarmUpSteps = 200;

constexpr int64_t kStepsBetweenLooks = 20;
constexpr int64_t kStepsToComeBack = 150;
constexpr int64_t kStepsToLearn = 500;

Finding DivergenceFrom(Point first, std::string began, std::string evidence) {
  return {.kind = IncidentKind::kDivergence,
          .severity = Severity::kCritical,
          .first = first,
          .harmful = true,
          .needs_restart = true,
          .began = std::move(began),
          .evidence = std::move(evidence),
          .advice = "with a lower learning rate"};
}

}  // namespace

// How far above its best the level may be: more than the loss's noise, and more than a share of
// both its size and its progress. A loss that never made progress must pass its start, or double.
double Departure::Margin(const LossTrend& trend) const {
  // The noise of a loss that diverges grows with it, and must not raise the bar for ever.
  const double noise = std::min(trend.noise(), away_.diverged ? away_.noise : 4 * calm_noise_);
  const double size = std::fabs(trend.best());
  if (trend.progress() <= 4 * noise) {
    const double doubled = std::max(size, 10 * noise);
    const double past_start = std::max(trend.first() - trend.best(), 0.0) + 4 * noise;
    return size <= 2 * noise ? doubled
                             : std::min(doubled, std::max(2 * margin_ * size, past_start));
  }
  return std::max(3 * noise, margin_ * std::max(size, trend.progress()));
}

// The mean tells a rise from noise sooner, and the median tells it from a lone spike.
bool Departure::IsLeaving(const LossTrend& trend) const {
  return trend.age() > kLevelSteps && trend.newest().Mean() - trend.level() > 2.7 * trend.noise() &&
         trend.newest().Median() - trend.level() > std::max(Margin(trend) / 2, 2 * trend.noise());
}

bool Departure::Diverged(const LossTrend& trend) {
  const double level = trend.level();
  const auto age = static_cast<double>(trend.age());
  if (age > 1.1 * (levels_.empty() ? 0 : levels_.back().first)) levels_.emplace_back(age, level);
  if (level <= trend.best()) {
    while (levels_.size() > 1 && levels_.front().first < age / 2) levels_.pop_front();
  }
  const double excess = level - trend.best();
  const double margin = Margin(trend);
  // A slow rise has begun long before it is a large share of the margin.
  const double wander = std::max(trend.noise(), margin / 100);
  floor_ = std::min(level, floor_ + wander / 100);
  if (excess <= margin / 4 && !away_.diverged) {
    // The level lags by half its window, and a cause may lie a few steps before its effect.
    if (const std::deque<Point>& points = trend.points(); level <= floor_ + wander) {
      left_at_ = points[points.size() / 2];
      clean_ = std::ssize(points) > kLevelSteps ? std::optional(points.front()) : std::nullopt;
    }
    if (excess <= std::fabs(trend.best()) && trend.noise() > 0) calm_noise_ = trend.noise();
  }
  // A level that leaps has left at the leap, even if it had been creeping up before.
  if (std::exchange(excess_, excess) <= margin && excess > 4 * margin && !away_.diverged) {
    left_at_ = trend.points()[trend.points().size() / 2];
  }
  // A loss that hovers around zero with nothing gained, as in policy gradients, has no best level.
  const bool has_best = std::max({std::fabs(trend.best()), trend.progress(), excess / 10}) >
                        2 * std::min(trend.noise(), 4 * calm_noise_);
  // A loss that drops at each epoch creeps up in between, and is still below its earlier level.
  const bool on_a_stair = excess < 3 * margin && level < levels_.front().second - margin;
  // A warm-up may undo a young run's first small gain.
  const bool warms_up = trend.age() < kWarmUpSteps && level < trend.first() &&
                        trend.first() - trend.best() < trend.first() / 3;
  if (away_.diverged ? excess <= margin / 2
                     : excess <= margin || !has_best || on_a_stair || warms_up) {
    away_ = {};
    return false;
  }
  away_.worst = std::max(away_.worst, excess);
  if (away_.diverged || ++away_.steps < steps_) return away_.diverged;
  const bool recovering = excess < (1 - kRecovery) * away_.worst && level < trend.first();
  away_ = {
      .diverged = !recovering, .worst = excess, .noise = std::min(trend.noise(), 4 * calm_noise_)};
  return away_.diverged;
}

std::optional<Finding> Departure::Check(const LossTrend& trend, const StepRow& step) {
  if (trend.age() == 1) left_at_ = PointOf(step);
  if (step.learning_rate) {
    if (rate_ > 0 && *step.learning_rate >= 3 * rate_ && trend.age() > 5) {
      rate_jump_ = {PointOf(step), *step.learning_rate / rate_};
    }
    rate_ = *step.learning_rate;
  }
  if (!trend.has_level() || !Diverged(trend)) return std::nullopt;
  return Describe(trend);
}

Finding Departure::Describe(const LossTrend& trend) const {
  Finding finding = DivergenceFrom(left_at_, "around that step, when the loss left its best level",
                                   absl::StrCat("the loss had been down at ", Number(trend.best()),
                                                ", and now stays near ", Number(trend.level())));
  finding.baseline = trend.best();
  finding.before = clean_;
  if (rate_jump_ && rate_jump_->first.sequence + kLevelSteps > left_at_.sequence &&
      rate_jump_->first.sequence < left_at_.sequence + kLevelSteps) {
    const auto& [at, factor] = *rate_jump_;
    finding.first = at;
    finding.began = absl::StrCat("at step ", at.step, ", when the learning rate rose ",
                                 Number(factor), " times");
    finding.before = Point{at.sequence - 1, at.step - 1};
  }
  return finding;
}

bool Runaway::Check(const LossTrend& trend) {
  constexpr int kStepsOver = 3;
  const double usual = trend.recent().Median();
  if (over_ == 0) bar_ = std::max({5 * usual, 3 * trend.first(), 2 * survived_});
  const bool is_calm = trend.latest() <= usual + 3 * trend.noise();
  highest_ = std::max(highest_, trend.latest());
  if (is_calm) survived_ = highest_;
  if (std::exchange(was_calm_, is_calm) && over_ == 0) first_ = trend.points().back();
  over_ = trend.age() > kLevelSteps && usual > 0 && trend.latest() > bar_ ? over_ + 1 : 0;
  return over_ >= kStepsOver;
}

std::optional<Finding> BadStart::Check(const LossTrend& trend) {
  const double first = trend.first();
  const double level = trend.level();
  if (trend.age() <= kLevelSteps) peak_ = std::max(peak_, trend.latest());
  if (!possible(trend)) return std::nullopt;

  if (trend.age() % kStepsBetweenLooks == 0) {
    // The first loss may have been an easy batch's, but then some later losses would be as low.
    const bool far = level > 3 * first && trend.last_few().Quantile(0.1) > 2 * first;
    const bool falls = looked_at_ == 0 || level < 0.95 * looked_at_;
    stays_up_ |= far && (level > 100 * first || !falls);
    const bool stuck = level > first && level > 0.98 * looked_at_;
    stays_up_ |= trend.age() >= kStepsToComeBack && highest_level_ > 3 * first && stuck;
    highest_level_ = std::max(highest_level_, level);
    looked_at_ = level;
  }
  const bool never_learnt = trend.age() >= kStepsToLearn && peak_ > 50 * std::max(first, level);
  if (!stays_up_ && !never_learnt) return std::nullopt;
  stays_up_ = true;
  Finding finding = DivergenceFrom(
      trend.start(), "in the first steps, when the loss blew up",
      absl::StrCat("the loss began at ", Number(first), ", reached ", Number(peak_),
                   ", and has not got below its start since; it is now near ", Number(level)));
  finding.baseline = first;
  finding.advice += " or a longer warm-up";
  return finding;
}

}  // namespace gradwatch::daemon
