#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/records.h"

namespace gradwatch::daemon {

// Where something began. For non-finite values it is the best evidence of the ranks heard so far,
// and it combines: with a late rank's, or with another node's.
struct Origin {
  std::vector<uint32_t> ranks;  // Rising. More than one on a tie.
  std::string host;             // Of the first of them.
  Phase phase = Phase::kUnknown;
  std::string tensor;

  Basis basis = Basis::kUnknown;
  uint32_t order = 0;  // For a crash, 1 if another node's rank is known to have failed before.
  uint64_t nan = 0;
  uint64_t inf = 0;
  bool or_beside = false;  // As in RankOrigin.

  uint32_t heard = 0;    // Ranks whose record of the step has been seen,
  uint32_t holders = 0;  // and those of them that had more than a reduced gradient to show.
  // `voters` and `job_holders` are those two counts for the whole job, from the vote.
  uint32_t voters = 0;
  uint32_t job_holders = 0;
  std::optional<uint32_t> voted_rank;  // The one rank that the vote shows to hold an origin.

  BatchPlace batch;  // On the first of its ranks.

  static Origin Of(const StepRecord& record, uint32_t rank, const std::string& host);

  // Whether `order` counts. Ranks run the same code, so within the passes their orders compare; a
  // weight or a reduced gradient has no place in time.
  bool timed() const { return basis != Basis::kParameter && basis != Basis::kReduced; }

  // Of two ranks' origins, the lower weakness wins. It is from 1 to 6, or 0 if there is no origin.
  int weakness() const;

  // Whether these ranks only received the values from ranks that have not been heard.
  bool elsewhere() const;

  // What may be shown: nothing if it is elsewhere, and no rank if all are alike.
  Origin Named() const;

  bool operator==(const Origin&) const = default;
};

// `a` and `b` come from different ranks, at the same step.
Origin Combine(const Origin& a, const Origin& b);

}  // namespace gradwatch::daemon
