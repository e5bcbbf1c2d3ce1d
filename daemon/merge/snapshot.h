// What the weights and the optimizer's state were at one point, so that a later attempt can be
// known to begin with them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// Shards are joined, so it is the same for any number of ranks.
struct Snapshot {
  // The store keeps these as they lie in memory.
  struct Tensor {
    enum Flag : uint32_t { kState = 1, kScattered = 2, kNonFinite = 4 };

    int64_t count;
    uint32_t name;   // Rank::Place's hash.
    uint32_t owner;  // Of its first piece.
    uint32_t fingerprint;
    uint32_t flags;
    float min;
    float max;
    float abs_min;
    uint32_t unused = 0;

    bool Has(Flag flag) const { return (flags & flag) != 0; }
  };

  std::vector<Tensor> tensors;  // By name.
  std::vector<double> rates;
  uint32_t ranks = 0;  // How many ranks the snapshot was read on.
  bool state_read = false;

  // It has no tensors if the record has no weights from before the step's update.
  static Snapshot Of(const Rank& rank, const StepRecord& record);
  static Snapshot Of(const ClosedStep& step);
  static Snapshot Join(std::span<const Snapshot> parts);

  // The digest covers the weights alone, and is 0 if there are none. Both hashes are stored, and
  // must never change.
  uint64_t Digest() const;
  uint64_t HashOfNames() const;

  bool nonfinite() const;
};

// How a snapshot differs from an earlier one.
struct Change {
  enum class Match : uint8_t { kUnknown, kDiffers, kLost, kSame };

  Match weights = Match::kUnknown;
  Match state = Match::kUnknown;
  std::vector<uint32_t> differing;  // The weights' names.
  size_t compared = 0;

  // `whole` says that each snapshot has all of its job's ranks.
  static Change Between(const Snapshot& then, const Snapshot& now, bool whole);
};

}  // namespace gradwatch::daemon
