// Follows the sizes of tensors, and finds those that are both large and far above their own past.
// Neither is enough alone: healthy values grow from a small start, and some pretrained ones are
// huge.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "daemon/incidents/rule.h"

namespace gradwatch::daemon {

class Growth {
 public:
  struct Limits {
    double large;
    double factor;
    int readings;    // In a row.
    int64_t memory;  // A tensor's past is its size one to two times this many steps ago.
  };
  struct Size {
    uint32_t tensor;
    double value;
  };
  struct Episode {
    uint32_t tensor = 0;
    Point first;
    double from = 0;
    double now = 0;
    int64_t crossed = 0;
  };

  explicit Growth(const Limits& limits) : limits_(limits) {}

  void Recall(const Incident& open) { recalled_ = open; }

  // `sizes` are in execution order, and not empty. With an episode, the answer is a warning that
  // lacks its kind and its words.
  Answer Add(const ClosedStep& step, std::span<const Size> sizes);

  const Episode& episode() const { return *episode_; }
  std::optional<double> largest() const { return largest_; }
  int64_t reach() const { return reach_; }

 private:
  struct Track {
    double past = -1;  // Negative before its first reading.
    double next_past = 0;
    int64_t turned = 0;  // When `past` last took over from `next_past`.
    double size = 0;
    Point usual;   // The last reading that was not on its way up.
    int over = 0;  // Readings in a row.
    double high = 0;
    int64_t high_at = 0;
    int64_t crossed = 0;  // The first of the readings that are over.
  };

  double Bar(const Track& track) const;
  void Follow(const ClosedStep& step, const Size& size);

  const Limits limits_;
  std::vector<Track> tracks_;
  std::optional<Episode> episode_;
  int clear_ = 0;  // Readings since the last finding. `readings` of them end the episode.
  std::optional<Incident> recalled_;
  std::optional<double> largest_;
  int64_t reach_ = Rule::kNoReach;
};

}  // namespace gradwatch::daemon
