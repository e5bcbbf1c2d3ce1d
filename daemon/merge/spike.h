#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "daemon/merge/origin.h"
#include "proto/records.h"

namespace gradwatch::daemon {

// Where a spike in one step would have come from, by the ranks heard so far. Like an Origin, it
// combines with another node's.
struct Spike {
  int64_t sequence = 0;
  int64_t step = 0;
  uint32_t rank = 0;  // The rank whose Outlier says most.
  std::string host;
  Outlier outlier;
  // The largest level and the largest jump among the other ranks.
  double others_level = 0;
  double others_jump = 0;
  uint32_t heard = 1;
  uint32_t voters = 1;
  uint32_t compared = 0;  // The ranks that have compared their rows.
  bool notes_differ = false;

  // Empty if the record has nothing to compare with.
  static std::optional<Spike> Of(const StepRecord& record, uint32_t rank, const std::string& host);

  // Whether a row, or else a micro-batch as a whole, stands out on that rank.
  bool in_batch() const { return outlier.in_batch; }
  // Whether the values or the gradient grew in a module, and did so on no other rank.
  bool in_module() const;
  // Whether that rank's gradient was far larger than the others' when it entered the model.
  bool in_rank() const;

  // What may be shown. It has no rank unless one stands out.
  Origin Named() const;

  bool operator==(const Spike&) const = default;
};

// `a` and `b` come from different ranks, at the same step.
Spike Combine(const Spike& a, const Spike& b);

}  // namespace gradwatch::daemon
