// Where two runs part ways, bit for bit.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "daemon/store/stores.h"

namespace gradwatch::daemon {

struct Difference {
  enum class Cause : uint8_t { kUnknown, kRandom, kOptimizerState, kLearningRate };
  static constexpr std::string_view kCauseNames[] = {"", "rng", "optimizer_state", "learning_rate"};

  int64_t step = 0;
  std::optional<uint32_t> rank;  // Empty if only the job's loss and norm remain of the step.
  Kind kind = Kind::kUnknown;
  std::string tensor;  // Empty if the step's records have been thinned out.
  Cause cause = Cause::kUnknown;
};

struct Comparison {
  uint64_t equal_steps = 0;   // Before the difference, if there is one.
  uint64_t coarse_steps = 0;  // Of those, how many had only a loss and a norm to compare.
  int64_t first_step = 0;     // The first and last that were compared.
  int64_t last_step = 0;
  uint64_t deleted_steps = 0;  // Of either run, which retention has deleted.
  std::optional<Difference> difference;
};

// A run is the steps of a line of attempts, newest first. Only the steps and ranks that both runs
// have are compared.
Comparison Compare(std::span<const Lineage::Stretch> a, std::span<const Lineage::Stretch> b);

}  // namespace gradwatch::daemon
