// The one place that decides which checkpoint is safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// What a job's earlier attempts have done to the checkpoints that they left.
class Past {
 public:
  static constexpr size_t kMaxAttempts = 32;  // The latest are kept.

  // Takes the attempts that took a step, oldest first.
  void Add(std::span<const Incident> incidents);

  // The previous attempt's standing harms, if an attempt that begins at `first_step` goes on from
  // weights that they touched.
  std::span<const Incident> HarmsAt(int64_t first_step) const;

  // The safe step of the attempt whose damaged weights `harm` shows, if there is one.
  std::optional<SafeStep> SourceOf(const Incident& harm) const;

 private:
  struct Attempt {
    SafeStep safe;  // With no step if no harm stood at the attempt's end, or if none was safe.
    std::vector<Incident> harms;

    bool Touched(int64_t first_step) const { return safe.step && first_step > *safe.step + 1; }
  };
  std::vector<Attempt> attempts_;
};

// Reads the past, which may be slow, so it is called only when needed. May be null.
using PastSource = std::function<Past()>;

// An attempt's safe step lies before the earliest harm that has not been seen to heal, and before
// the warnings that led up to a critical one. Where the weights came in bad, it is the earlier
// attempt's. Empty if no harm stands, so all steps are safe.
std::optional<SafeStep> SafeStepOf(std::span<const Incident> incidents, const PastSource& past);

// Sets each incident's `safe`: the step before it, unless the attempt's safe step is earlier. Also
// sets what it knows of the others: `after_harm` and `precursors`.
void MarkSafeSteps(std::span<Incident> incidents, const PastSource& past);

}  // namespace gradwatch::daemon
