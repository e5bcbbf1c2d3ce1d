#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "daemon/merge/roster.h"
#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// Holds an attempt's records until their step can close, and closes steps in order. A step closes
// when no rank of this node can still report it, at its deadline, or when the Merger is full.
class Merger {
 public:
  // Longer than a shim takes to reconnect, so that a daemon's restart makes no partial steps.
  static constexpr Seconds kDeadline = 2;
  static constexpr size_t kMaxWaitingBytes = size_t{64} << 20;

  Merger(const Roster& roster, uint32_t local_ranks, uint64_t next_sequence)
      : roster_(roster), local_ranks_(local_ranks), next_sequence_(next_sequence) {}

  // For a step that has not closed.
  void Add(const Rank& rank, StepRecord record, Seconds now);

  std::optional<ClosedStep> CloseNext(Seconds now);

  // Steps before this have closed.
  uint64_t next_sequence() const { return next_sequence_; }
  bool is_full() const { return waiting_bytes_ > kMaxWaitingBytes; }

 private:
  struct Waiting {
    Seconds deadline = 0;
    size_t bytes = 0;
    std::vector<RankStep> ranks;
  };

  bool AllHeard(uint64_t sequence) const;

  const Roster& roster_;
  const uint32_t local_ranks_;
  uint64_t next_sequence_;
  std::map<uint64_t, Waiting> waiting_;
  size_t waiting_bytes_ = 0;
  // Set by a missed deadline, and cleared when all report again. Meanwhile steps do not wait for
  // ranks with no stream, or every alert would come a deadline late.
  bool ranks_missing_ = false;
};

}  // namespace gradwatch::daemon
