// A few bytes for each step and rank, which date any difference between two runs long after the
// step's record has been thinned out.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "daemon/merge/roster.h"
#include "proto/records.h"

namespace gradwatch::daemon {

struct StepHash {
  // In the order in which a difference spreads.
  enum Part : uint8_t { kWeights, kForward, kBackward, kReduced };
  static constexpr Kind kKindOfPart[] = {Kind::kParam, Kind::kActivation, Kind::kActivationGrad,
                                         Kind::kGrad};

  // Values compare only if the same tensors were read, and runs sample at different steps.
  struct Sums {
    uint32_t names = 0;  // 0 if no tensor was read.
    uint32_t values = 0;
  };

  // The store keeps these bytes as they are.
  std::array<Sums, std::size(kKindOfPart)> parts;
  uint32_t random = 0;

  static StepHash Of(const Rank& rank, const StepRecord& record);
  static std::optional<Part> PartOf(Kind kind);
};
static_assert(sizeof(StepHash) == 36);

}  // namespace gradwatch::daemon
