#include "daemon/rules/scalar_past.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "daemon/incidents/rule.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kReadingsForJump = 5;
// A move is measured over a lag, which spans at least this many steps and readings.
constexpr int64_t kStepsInLag = 64;
constexpr size_t kReadingsInLag = 6;
constexpr double kLevelPace = 0.05;  // Of the way to a limit, in a lag.

// How far a move has come. What grows from near zero, as a KL does, is measured by its logarithm.
double ShareOfWay(double from, double now, double to) {
  const auto scaled = [&](double x) {
    return to > std::max(from, 0.0) ? std::asinh(x / to * 1e3) : x;
  };
  return (scaled(now) - scaled(from)) / (scaled(to) - scaled(from));
}

double ShareOfWayTo(const ScalarLimit& limit, double from, double now) {
  double share = 0;
  for (const std::optional<double>& bound : {limit.above, limit.below}) {
    if (bound && *bound != from) share = std::max(share, ShareOfWay(from, now, *bound));
  }
  if (limit.jump && from * now > 0) {
    share = std::max(share, std::fabs(std::log(now / from)) / std::log(*limit.jump));
  }
  return std::min(share, 1.0);
}

}  // namespace

void ScalarPast::Add(Point at, double value, const ScalarLimit& limit) {
  readings_.push_back({at, value});
  values_.Add(value);
  const size_t last = readings_.size() - 1;
  const size_t lag = Lag();
  const size_t span = std::max(lag, last / 2);
  const double level = kLevelPace * static_cast<double>(span) / static_cast<double>(lag);
  if (span < last && ShareOfWayTo(limit, LevelAt(last - span), LevelAt(last)) < level) {
    readings_.erase(readings_.begin(), readings_.end() - static_cast<ptrdiff_t>(span) - 1);
  }
}

std::optional<double> ScalarPast::usual() const {
  return values_.size() >= kReadingsForJump ? std::optional(values_.Median()) : std::nullopt;
}

bool ScalarPast::Spans(double value) const {
  return !readings_.empty() && value >= values_.Quantile(0) && value <= values_.Quantile(1);
}

int64_t ScalarPast::reach() const {
  return readings_.empty() ? Rule::kNoReach : readings_.front().at.sequence - 1;
}

std::optional<double> ScalarPast::Date(Point now, double value, Finding& finding) const {
  finding.first = now;
  if (readings_.empty()) return std::nullopt;
  value = std::clamp<double>(value, -FLT_MAX, FLT_MAX);
  const size_t last = readings_.size() - 1;
  // A collapse may follow a far slower drift, which is then no part of it.
  const auto back = [&](size_t span) { return LevelAt(last - std::min(span, last)); };
  size_t span = Lag();
  while (span < last && ShareOfWay(back(2 * span), back(span), value) > 0.1) span *= 2;
  const double usual = back(span);

  const auto progress = [&](double level) { return ShareOfWay(usual, level, value); };
  const auto last_within = [&](double share) {
    size_t i = last;
    while (i > 0 && std::max(progress(readings_[i].value), progress(LevelAt(i))) > share) --i;
    return i;
  };
  size_t calm = last_within(0.1);
  // The first tenth of the way is lost in the noise. It is taken to be slower than the next two.
  const size_t start = calm - std::min(calm, last_within(0.3) - calm);
  while (calm > 0 && progress(readings_[calm].value) - progress(readings_[calm - 1].value) > 0.02) {
    --calm;
  }
  if (calm < last) finding.first = readings_[calm + 1].at;
  // A logged value may be a mean since the reading before, and hide the move's start.
  const size_t before = std::min(calm, start);
  finding.before = before > 0 ? readings_[before - 1].at : PointBefore(readings_[0].at);
  return usual;
}

size_t ScalarPast::Lag() const {
  const auto first =
      std::ranges::upper_bound(readings_, readings_.back().at.sequence - kStepsInLag, {},
                               [](const Value& each) { return each.at.sequence; });
  return std::max<size_t>(readings_.end() - first, kReadingsInLag);
}

double ScalarPast::LevelAt(size_t i) const {
  const size_t width = std::min(std::clamp<size_t>(Lag() / 4, 3, 15) | 1, readings_.size());
  const size_t first = std::min(i - std::min(i, width / 2), readings_.size() - width);
  Window near(width);
  for (size_t each = first; each < first + width; ++each) near.Add(readings_[each].value);
  return near.Median();
}

}  // namespace gradwatch::daemon
