#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "daemon/incidents/checkpoints.h"
#include "daemon/store/store.h"

namespace gradwatch::daemon {

// A live attempt's checkpoints, and the readings of its weights, until they are in the store. The
// Node's lock guards it.
class Saves {
 public:
  explicit Saves(const AttemptRow& attempt) : attempt_(attempt) {}

  // Takes what the store has.
  void Restore(std::vector<Checkpoint> checkpoints, int64_t first_step);

  // `checkpoint` has its sequence. Past kMaxCheckpoints the oldest gives way, or the oldest of
  // those that come after the sequence `safe`.
  void Add(const Rank& rank, Checkpoint checkpoint, int64_t safe);

  // The weights after the step `at`, as a vote found them. -1 is the attempt's start.
  void Add(Point at, Snapshot snapshot);

  // Weights with this digest have not moved, so they show no descent.
  void set_first_digest(uint64_t digest) { first_digest_ = digest; }

  void Save(Store& store);
  void OnCommit(bool stored, const Store& store);

  // The caller sets the link's other fields.
  const std::shared_ptr<Link>& link() { return link_; }
  std::span<const daemon::Save> all() const { return link_->saves; }

 private:
  using Key = std::pair<int64_t, std::string>;

  // What each rank has said of one step's checkpoints.
  struct Declared {
    std::map<std::string, std::set<uint32_t>> ranks;  // By path.
    std::map<uint32_t, Snapshot> readings;
  };

  void Evict(int64_t safe);
  void Keep(Point at, bool at_save, Snapshot snapshot);

  const AttemptRow& attempt_;
  const std::shared_ptr<Link> link_ = std::make_shared<Link>();
  std::map<int64_t, Declared> declared_;  // The latest few, by sequence.
  uint64_t first_digest_ = 0;

  // What the store lacks.
  std::set<Key> changed_;
  std::vector<Checkpoint> evicted_;
  std::map<std::pair<int64_t, bool>, Store::Reading> readings_;
  bool marked_lost_ = false;
};

}  // namespace gradwatch::daemon
