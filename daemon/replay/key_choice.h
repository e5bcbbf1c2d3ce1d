// Telling, from a log's first entries, which of their keys hold what.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/replay/columns.h"
#include "daemon/replay/pairs.h"

namespace gradwatch::daemon {

// An entry that outlives its text.
struct KeptEntry {
  KeptEntry(const std::vector<Pair>& from, uint64_t where, bool incomplete);
  std::vector<Pair> Pairs() const;

  std::vector<std::pair<std::string, std::string>> pairs;
  uint64_t where;
  bool incomplete;
};

// Each of `entries` has a loss or a norm.
absl::StatusOr<ColumnChoice> ChooseKeys(std::vector<const KeptEntry*> entries,
                                        const ColumnChoice& choice);

}  // namespace gradwatch::daemon
