#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "daemon/archive/bucket.h"
#include "daemon/live/node.h"

namespace gradwatch::daemon {

// Decides whether this node reports an incident, and with which words. With an archive, a thread
// holds an Election there, and the winner tells the whole job's story. The main thread uses this,
// and waits for that thread only so long.
class Herald {
 public:
  static constexpr Seconds kPatience = 2.5;  // With the archive, beyond the election's own pause.
  static constexpr size_t kMaxCases = 1000;

  struct Ruling {
    Incident incident;
    bool is_ours;
    bool is_elected = false;  // Otherwise other nodes may think the same.
  };

  // `bucket` may be null. The thread may be stuck in a file system for good, so it shares the Node.
  Herald(std::unique_ptr<Bucket> bucket, std::shared_ptr<const Node> node, bool has_listeners);
  ~Herald();

  void Submit(const Incident& incident, Seconds now);

  // An incident that was ruled to be another node's may come again as this node's, if the other
  // node has gone.
  std::vector<Ruling> TakeRulings(Seconds now);

  // Whether an incident of this attempt is ruled on by an election.
  bool Elects(const Attempt& attempt) const {
    return thread_.joinable() && attempt.has_other_nodes();
  }

  // Whether the incident's election is open, and its latest ruling. Both apply to the incident's
  // present severity.
  bool IsOpen(const Incident& incident) const;
  std::optional<Ruling> RulingOn(const Incident& incident) const;

  bool idle() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread thread_;
  const bool has_listeners_;
  std::vector<Ruling> at_once_;
};

}  // namespace gradwatch::daemon
