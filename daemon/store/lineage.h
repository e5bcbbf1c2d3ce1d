#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/store/history.h"

namespace gradwatch::daemon {

// The lines of descent among the Stores' attempts, for the commands and for a daemon whose job has
// just begun. It remembers its answers.
class Lineage {
 public:
  using Attempts = std::vector<std::unique_ptr<History>>;
  using Names = std::map<std::pair<std::string, std::string>, History*>;  // By job and attempt.

  // The Stores keep the first two, and order `attempts`.
  Lineage(const Attempts& attempts, const Names& names, size_t stores, Inspect inspect)
      : attempts_(attempts), names_(names), stores_(stores), inspect_(std::move(inspect)) {}

  // Where an attempt that began so was resumed from. `first` is its first snapshot, if it has one.
  // `offered` is the checkpoint that `run --resume` gave it, which it may have ignored.
  std::optional<Descent> Trace(const AttemptRow& attempt, const Start& start, const Snapshot& first,
                               const std::string& offered = "");

  const std::optional<Descent>& DescentOf(History& attempt);

  // Null if that attempt is not in the Stores.
  History* Find(const Descent& descent) const;
  History* ParentOf(History& attempt);

  // What an attempt with this descent inherits, also on a mere claim.
  Past PastAfter(const Descent& descent);
  Past PastOf(History& attempt);

  // The attempts that it is proven to descend from. The caller puts the attempt's own link first.
  Line LineAfter(const Descent& descent);
  Line LineOf(History& attempt);

  Choice Choose(History& attempt, int64_t limit = INT64_MAX);

  // The attempts that took the steps up to and including a point, newest first.
  struct Stretch {
    History* attempt;
    int64_t last;   // The last of its steps that count.
    int64_t shift;  // What to add to its sequences, so that the point's is -1.
  };
  std::vector<Stretch> StretchesUpTo(const Descent& descent);

 private:
  class Tracer;

  std::shared_ptr<const Link> LinkOf(History& attempt);
  const History* LastToDeclare(const std::string& path, const History& since);

  const Attempts& attempts_;
  const Names& names_;
  const size_t stores_;
  const Inspect inspect_;
  std::map<const History*, std::optional<Descent>> descents_;
  std::map<const History*, Past> pasts_;
  std::map<const History*, std::shared_ptr<const Link>> links_;
  std::map<std::string, const History*> declarers_;  // By path, of the last `scanned_` attempts.
  size_t scanned_ = 0;
};

// A scheduler's job has its number in its name, and gets a new one when it is submitted again.
std::string_view WithoutNumber(std::string_view job);

// How an attempt's first snapshot differs from the readings at the point that it resumed.
Change ChangeSince(History& parent, int64_t sequence, const Snapshot& first, uint32_t world_size);

}  // namespace gradwatch::daemon
