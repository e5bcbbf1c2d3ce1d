// The vote is one SUM all-reduce a step. A rank's ballot goes in, and the job's tally comes out;
// both are kVoteSize doubles. Every entry is always finite, since collectives lose or spread NaN.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/task.h"

namespace gradwatch {

enum VoteEntry : int {
  // Numbers of ranks.
  kVoters,
  kBadGradient,
  kWithLoss,
  kBadLoss,
  kHoldsOrigin,
  kUnmeasured,  // Gave no gradients, though it may have some: voids the norm and the checks.
  kUnchecked,   // Gave no fingerprints: voids the checks.
  // Sums.
  kSquaredNorm,
  kLossSum,
  // Zero modulo 2^32 when all copies agree.
  kDataParallelCheck,
  kOtherCopiesCheck,
  // The number of ranks that have heard of an incident that stops the job. The host sets it.
  kStop,
  // The number of ranks that have declared a checkpoint since the last vote. The same.
  kSaved,
  // The number of ranks that cannot reach their daemon. The same.
  kUnheard,
  // The sum, over the ranks that hold an origin, of the rank plus one.
  kOriginRanks,
};

// Larger than the entries in use, so that releases can add one and still vote together.
inline constexpr int kVoteSize = 16;

// A norm or a loss beyond this enters the vote as this.
inline constexpr double kLargestVoted = 1e150;

// What some rows contribute to a ballot.
struct Contribution {
  double squared_norm = 0;
  double loss = 0;
  uint32_t data_parallel_check = 0;
  uint32_t other_copies_check = 0;
  uint32_t flags = 0;  // Bits numbered by VoteEntry.
  uint32_t rank_plus_one = 0;

  GW_HOST_DEVICE void Add(const Row& row) {
    const Role::Use use = row.role.use;
    const Summary& summary = row.summary;
    const bool bad = summary.nonfinite() > 0;
    const uint32_t check = row.role.check_weight * summary.fingerprint;
    data_parallel_check += row.role.data_parallel ? check : 0;
    other_copies_check += row.role.data_parallel ? 0 : check;
    if (use != Role::kGradient && use != Role::kNone) {
      rank_plus_one = static_cast<uint32_t>(row.role.weight);
    }
    if (use == Role::kGradient) {
      const double norm = Lesser(summary.norm(), kLargestVoted);
      squared_norm += norm * norm * row.role.weight;
      if (bad) flags |= 1U << kBadGradient;
    } else if (use == Role::kLoss && summary.count > 0) {
      flags |= 1U << kWithLoss | (bad ? 1U << kBadLoss | 1U << kHoldsOrigin : 0);
      if (!bad) loss += Greater(Lesser(summary.mean, kLargestVoted), -kLargestVoted);
    } else if ((use == Role::kSuspect && bad) || (use == Role::kActivation && summary.nan > 0)) {
      flags |= 1U << kHoldsOrigin;
    }
  }

  GW_HOST_DEVICE void Add(const Contribution& other) {
    squared_norm += other.squared_norm;
    loss += other.loss;
    data_parallel_check += other.data_parallel_check;
    other_copies_check += other.other_copies_check;
    flags |= other.flags;
    rank_plus_one |= other.rank_plus_one;
  }

  GW_HOST_DEVICE void Write(double* ballot) const {
    for (int entry = 0; entry < kVoteSize; ++entry) ballot[entry] = flags >> entry & 1;
    ballot[kVoters] = 1;
    ballot[kSquaredNorm] = Lesser(squared_norm, kLargestVoted * kLargestVoted);
    ballot[kLossSum] = loss;
    ballot[kDataParallelCheck] = data_parallel_check;
    ballot[kOtherCopiesCheck] = other_copies_check;
    ballot[kOriginRanks] = ballot[kHoldsOrigin] * rank_plus_one;
  }
};

GW_HOST_DEVICE bool SawNonFinite(const double* tally) {
  return tally[kBadGradient] > 0 || tally[kBadLoss] > 0;
}

// Whether all ranks read their weights after this vote. One rank alone may have declared a
// checkpoint, and the others learn of it only here.
GW_HOST_DEVICE bool CallsForWeights(const double* tally) {
  return SawNonFinite(tally) || tally[kSaved] > 0;
}

}  // namespace gradwatch
