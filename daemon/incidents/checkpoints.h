// From the safe step to the files that hold it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

inline constexpr size_t kMaxCheckpoints = 1000;  // For an attempt. The latest are kept.

// What one attempt has saved.
struct Saves {
  std::vector<Checkpoint> checkpoints;  // In the order in which they were declared.
  std::optional<SafeStep> safe;         // From SafeStepOf.
  std::optional<int64_t> first_step;    // If it took one, and its numbers are the trainer's.
  bool began_damaged = false;

  static Saves Of(std::vector<Checkpoint> checkpoints, std::span<const Incident> incidents,
                  std::optional<int64_t> first_step);
};

// Takes a job's attempts, oldest first. Returns the checkpoints that the last can go back to,
// newest first: its own and those that it descends from, if no harm has touched them and nothing
// has been saved over them. `later` has what the attempts after the last have saved.
std::vector<Checkpoint> SafeCheckpoints(std::span<const Saves> attempts,
                                        std::span<const Checkpoint> later = {});

// An incident that has healed speaks of an earlier step than the attempt's safe one.
inline bool Suits(const Checkpoint& checkpoint, const Incident& incident) {
  return checkpoint.step <= incident.safe.step.value_or(INT64_MAX);
}

// Gives the newest of them to the incidents that may need one. `safe` is called only then.
using CheckpointSource = std::function<std::vector<Checkpoint>()>;
void NameCheckpoint(std::span<Incident> incidents, const CheckpointSource& safe);

}  // namespace gradwatch::daemon
