#include "daemon/replay/rounded_steps.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

constexpr int64_t kLargestRounded = int64_t{1} << 44;  // Times a count of lines, it still fits.

// Neighbouring lines with the same number.
struct Repetition {
  RoundedStep number;
  int64_t lines = 0;
  int64_t steps = 0;
};

enum class Rounding : uint8_t { kHalfToEven, kHalfUp, kDown };

// The lowest and the highest step that are written as `number`.
std::pair<int64_t, int64_t> RangeOf(RoundedStep number, Rounding rounding) {
  const auto [value, precision] = number;
  if (rounding == Rounding::kDown) return {value, value + precision - 1};
  const int64_t half = precision / 2;
  if (rounding == Rounding::kHalfUp) return {value - half, value - half + precision - 1};
  // Only a whole number's tie is exact in binary. One such as 1.15 may go either way.
  const bool is_whole = std::lround(std::log10(precision)) % 3 == 0;
  const int64_t reach = half > 0 && is_whole && value / precision % 2 == 1 ? half - 1 : half;
  return {std::max<int64_t>(value - reach, 0), value + reach};
}

// Evenly spaced steps, and how many repetitions they explain.
struct Progression {
  int64_t first = 0;
  int64_t stride = 0;
  size_t length = 0;
};

// The longest progression that begins between `low` and `high`. Given a choice, it begins at a
// multiple of the stride, and just after the round number, which is where a job resumes from a
// checkpoint.
Progression Longest(std::span<const Repetition> all, int64_t stride, Rounding rounding, int64_t low,
                    int64_t high) {
  const bool is_given = low == high;
  Progression best{0, stride, 0};
  int64_t passed = 0;
  for (const Repetition& each : all) {
    const auto [lowest, highest] = RangeOf(each.number, rounding);
    low = std::max(low, lowest - passed * stride);
    passed += each.steps;
    high = std::min(high, highest - (passed - 1) * stride);
    if (low > high) break;
    const int64_t least = is_given ? low : (low + stride - 1) / stride * stride;
    const int64_t most = is_given ? low : high / stride * stride;
    if (least > most) break;
    best.first = std::clamp((all[0].number.value / stride + 1) * stride, least, most);
    ++best.length;
  }
  return best;
}

// The likeliest of the progressions that explain the most: it goes on as the log has, or has a
// round stride.
Progression Likeliest(std::span<const Repetition> all, int64_t last, int64_t stride) {
  const bool goes_back = last > RangeOf(all[0].number, Rounding::kDown).second;
  const int64_t low = goes_back || stride == 0 ? 0 : last + 1;
  Progression best;
  const auto consider = [&](int64_t each, Rounding rounding, int64_t from, int64_t to) {
    if (each <= 0 || each > kLargestRounded) return;
    const Progression found = Longest(all, each, rounding, from, to);
    if (found.length > best.length) best = found;
  };
  for (const Rounding rounding : {Rounding::kHalfToEven, Rounding::kHalfUp, Rounding::kDown}) {
    consider(stride, rounding, last + stride, last + stride);
  }
  if (goes_back) consider(stride, Rounding::kHalfToEven, low, INT64_MAX);
  using Digits = std::initializer_list<int64_t>;
  for (const Digits& digits : {Digits{5, 2, 1}, Digits{25, 15, 8, 6, 4, 3}}) {
    for (int64_t power = 1'000'000'000; power > 0; power /= 10) {
      for (const int64_t each : digits)
        consider(each * power, Rounding::kHalfToEven, low, INT64_MAX);
    }
  }
  consider(stride, Rounding::kHalfToEven, low, INT64_MAX);
  return best;
}

}  // namespace

std::optional<RoundedStep> ParseRoundedStep(std::string_view text) {
  text = Trimmed(text.substr(0, text.find('/')));
  const size_t suffix =
      text.empty() ? std::string_view::npos : std::string_view("kKmMBG").find(text.back());
  if (suffix == std::string_view::npos) return std::nullopt;
  text = Trimmed(text.substr(0, text.size() - 1));
  const std::optional<double> number = ParseNumber(text, '.');
  if (!number || text.find_first_not_of("0123456789.") != std::string_view::npos)
    return std::nullopt;
  constexpr int64_t kUnits[] = {1'000, 1'000'000, 1'000'000'000};
  int64_t precision = kUnits[suffix / 2];
  const double value = *number * static_cast<double>(precision);
  if (value > kLargestRounded) return std::nullopt;
  for (size_t i = std::min(text.find('.'), text.size()) + 1; i < text.size() && precision > 1;
       ++i) {
    precision /= 10;
  }
  return RoundedStep{std::llround(value), precision};
}

void StepSpacing::Note(int64_t step) {
  if (step > last_) stride_ = step - last_;
  if (step != last_) copies_before_ = std::exchange(copies_, 0);
  ++copies_;
  last_ = step;
}

std::vector<int64_t> StepSpacing::StepsOf(std::span<const RoundedStep> lines) const {
  const int64_t copies = std::max<int64_t>(std::min(copies_, copies_before_), 1);
  std::vector<Repetition> all;
  for (const RoundedStep& line : lines) {
    if (all.empty() || all.back().number != line) all.push_back({line});
    all.back().steps = all.back().lines++ / copies + 1;
  }
  std::vector<int64_t> steps;
  int64_t stride = stride_;
  for (std::span<const Repetition> rest = all; !rest.empty();) {
    const int64_t last = steps.empty() ? last_ : steps.back();
    Progression next = Likeliest(rest, last, stride);
    if (next.length == 0) {  // There are more lines than steps, so they make one row.
      next = {std::max(last, rest[0].number.value), 0, 1};
    } else {
      stride = next.stride;
    }
    for (const Repetition& each : rest.first(next.length)) {
      for (int64_t line = 0; line < each.lines; ++line) {
        steps.push_back(next.first + line / copies * next.stride);
      }
      next.first += each.steps * next.stride;
    }
    rest = rest.subspan(next.length);
  }
  return steps;
}

}  // namespace gradwatch::daemon
