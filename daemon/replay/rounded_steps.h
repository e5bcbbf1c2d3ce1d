// Step numbers that a log has rounded, as LeRobot's does: 600, 800, 1K, 1K, 1K, 2K.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace gradwatch::daemon {

// "1.2K" is 1200, at a precision of 100.
struct RoundedStep {
  int64_t value = 0;
  int64_t precision = 1;

  bool operator==(const RoundedStep&) const = default;
};

// It may be followed by "/total". Empty for a number with no suffix.
std::optional<RoundedStep> ParseRoundedStep(std::string_view text);

// Works out the steps behind rounded numbers, since a program logs at a steady stride. Where no one
// stride explains the lines, each step is still one that rounds to its line's number.
class StepSpacing {
 public:
  // Call this for every line, in order, once the line's step is known.
  void Note(int64_t step);

  // A step for each of the next lines, whose numbers must not go back.
  std::vector<int64_t> StepsOf(std::span<const RoundedStep> lines) const;

 private:
  int64_t last_ = 0;
  int64_t stride_ = 0;
  int64_t copies_ = 0;         // How many lines have had the last step,
  int64_t copies_before_ = 0;  // and the step before it. Each rank may write one.
};

}  // namespace gradwatch::daemon
