// Finds the weights that get gradients and do not move.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/incidents/rule.h"

namespace gradwatch::daemon {

class Stillness {
 public:
  enum class Cause : uint8_t { kUnknown, kRounding, kNoOptimizer, kZeroRate };

  struct Still {
    uint32_t gradient;  // Its id in the Roster.
    Point since;
    Cause cause;
    DType dtype;
    bool excused;      // It is a 16-bit copy, and a master copy may be moving.
    double share = 1;  // Of its elements.
  };

  // An obstacle that the ranks report counts once it has stood for `patience` steps.
  explicit Stillness(double patience) : patience_(patience) {}

  // Whether the step had news of the weights.
  bool Add(const ClosedStep& step);

  const std::vector<Still>& still() const { return still_; }
  bool all() const {
    return !still_.empty() && still_.size() == trained_ &&
           std::ranges::all_of(still_, [](const Still& each) { return each.share == 1; });
  }
  // Whether two readings of the weights have been compared.
  bool compared() const { return compared_; }

  // Why the weight does not move, to go on from "it does not change, because ", and what to do.
  static std::string Reason(const Still& still);
  static std::string Cure(const Still& still);

 private:
  struct Weight {
    std::optional<uint32_t> fingerprint;
    DType dtype = DType::kFloat32;
    Point read;                  // When it was first seen with that fingerprint.
    int pushes = 0;              // Looks since then that found a gradient, and no skipped update.
    int64_t pushed = INT64_MIN;  // The sequence of the last push.
    bool unmoved = false;
    Cause obstacle = Cause::kUnknown;
    Point obstacle_since;
    bool moves_anyway = false;  // Something other than the optimizer changes it.
    bool direct = false;        // A rank has said that its updates go straight into it.

    // The other fields are about the weight's sample, which is read more often than the whole
    // weight.
    double rms = 0;
    bool has_small_elements = false;     // True of random values, and false of a norm's gains.
    int firm_pushes = 0;                 // Pushes in which nearly every element had a gradient.
    double gradient_rms = 0;             // At the last firm push.
    std::optional<Point> sampled_still;  // Since when most of its sample has not moved.
    double unmoved_share = 0;
    int64_t longest_rest = 0;  // The weight's longest rest, in steps, after which it moved again.
    bool should_have_moved = false;
  };

  void NotePushes(const ClosedStep& step);
  bool NoteObstacles(const ClosedStep& step);
  bool NoteReadings(const ClosedStep& step);
  bool NoteSamples(const ClosedStep& step);
  bool ShouldHaveMoved(const Weight& weight, const ClosedStep& step, int64_t samples) const;
  void Judge(const ClosedStep& step);

  const double patience_;
  std::vector<Weight> weights_;  // By their gradients' ids.
  std::optional<Point> zero_rate_since_;
  Point sampled_;  // The step of the last samples.
  double sampled_rate_ = 0;
  double highest_rate_ = 0;
  std::vector<Still> still_;
  size_t trained_ = 0;
  bool compared_ = false;
};

}  // namespace gradwatch::daemon
