#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/archive/keys.h"
#include "daemon/archive/object.h"
#include "daemon/store/source.h"
#include "daemon/store/start.h"

namespace gradwatch::daemon {

// What a node's store has of one attempt, as its next head, which still lacks the list of objects.
struct Head {
  static constexpr uint64_t kSteps = 256;
  static constexpr size_t kMaxSaveBytes = size_t{8} << 20;  // The oldest checkpoints give way.

  // What only the daemon knows.
  enum class State : uint8_t {
    kRunning,
    kToldToStop,  // It may be killed at any moment, so it counts as cut short.
    kLeft,        // This daemon will say no more of it.
  };

  AttemptRow row;
  std::optional<Start> start;
  std::vector<Incident> incidents;
  std::vector<int64_t> points;  // The sequences with a reading of the weights, newest first.
  HeadName name;
  ObjectWriter object;

  // NotFound if the store lacks the attempt.
  static absl::StatusOr<Head> Read(StoreSource& store, const std::string& job,
                                   const std::string& attempt, State state);
};

}  // namespace gradwatch::daemon
