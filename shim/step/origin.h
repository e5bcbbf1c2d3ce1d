#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "shim/step/plan.h"

namespace gradwatch::shim {

// Finds where this rank's non-finite values were made, as opposed to where they were seen. It runs
// in the shim, on the sender thread, because only there is every observation still in execution
// order: the wire carries one merged Summary for all micro-batches.
class OriginFinder {
 public:
  // Call it for every step, since it learns from clean ones which tensors hold non-finite values
  // by design. `vote` is empty for a step that the process did not finish.
  std::optional<RankOrigin> Find(std::span<const TensorInfo> catalog,
                                 std::span<const Observation> observations,
                                 const std::optional<Vote>& vote, bool weights_tell,
                                 std::span<const Note> notes);

  // After Find. Each pass begins with the same tensor. It is empty if all of them ended finite.
  RankOrigin InEvaluations(std::span<const TensorInfo> catalog,
                           std::span<const Observation> observations) const;

 private:
  class Search;

  // Whether a tensor holds non-finite values of a class that it does not hold on clean steps.
  bool Unusual(Kind kind, const Observation& observation) const;
  void Learn(std::span<const TensorInfo> catalog, std::span<const Observation> observations);

  uint64_t clean_steps_ = 0;
  // For each tensor, and for NaN, +Inf and -Inf: the count of clean steps up to which it is usual.
  std::vector<std::array<uint64_t, 3>> usual_until_;
};

}  // namespace gradwatch::shim
