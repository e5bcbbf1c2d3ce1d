#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/store/history.h"

namespace gradwatch::daemon {

// Reads an attempt's scalars and notes, from all of its nodes. Ask it for steps in rising order: it
// holds only the next few thousand rows. The History must outlive it.
class UserValues {
 public:
  using Scalars = std::map<std::string, double>;

  explicit UserValues(History& history) : history_(history) {}

  std::map<uint32_t, std::string> NotesAt(int64_t sequence);
  std::map<uint32_t, Scalars> ScalarsByRank(int64_t sequence);
  // Each is the mean over the ranks that gave it.
  Scalars ScalarsAt(int64_t sequence);

 private:
  struct Cursor {
    const Question& question;
    Reader::RankRows rows = {};
    std::vector<int64_t> read_to = {};  // For each node, the last sequence that is in `rows`.
  };

  void Advance(Cursor& cursor, int64_t first, int64_t last);

  History& history_;
  Cursor scalars_{kAskScalars};
  Cursor notes_{kAskNotes};
};

}  // namespace gradwatch::daemon
