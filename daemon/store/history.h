#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/incidents/checkpoints.h"
#include "daemon/store/reader.h"

namespace gradwatch::daemon {

class Lineage;

// One attempt, put together from every store that has a part of it. Records are merged by the
// daemon's own code, so the result is what one daemon would have made of all ranks.
class History {
 public:
  const AttemptRow& row() const { return row_; }
  const Roster& roster();

  // An episode that several nodes saw is one incident, with the best origin among them.
  std::vector<Incident> Incidents();

  // The merged incidents as they are stored, with no safe steps and no checkpoints.
  std::vector<Incident> MergedIncidents();

  Verdict verdict();

  // The ranks whose nodes are among the stores, rising.
  std::vector<uint32_t> ranks();

  // "Covers 8 of 16 ranks; missing: 8-15.", which nodes have fallen silent, and how old an
  // archive's word on a running job is. Nothing for a job that one store has whole.
  std::string WhichPart();

  // Whether rank 0's node is there, and has been heard for as long as the others.
  bool HearsFirstRank();

  // See Link::saved_elsewhere.
  std::optional<int64_t> SavedElsewhere();

  // Empty if no harm stands.
  std::optional<SafeStep> Safe();

  // Empty if it has taken no step. Its `descent` is only what its daemons knew: see Lineage.
  const std::optional<Start>& start();

  // The last step that the rules have seen.
  std::optional<StepRow> LastStep();
  std::optional<StepRow> StepAt(int64_t sequence);

  // Its checkpoints, and whether others have been lost.
  const std::vector<Save>& saves();
  bool lost_saves() { return saves(), lost_saves_; }

  // The readings of the weights after one step, each joined over the nodes. -1 is the start.
  std::vector<Snapshot> SnapshotsAt(int64_t sequence);

  // The latest points that have a snapshot, newest first.
  std::vector<Point> Points(uint64_t limit);

  // The points whose weights have this digest, by readings that reached no daemon.
  std::vector<Point> UnheardMatches(uint64_t digest);

  // The hashes of kHashedStepsInAnswer steps from `sequence` on.
  Reader::Hashes Hashes(uint64_t sequence);

  // Returns this whole History or, if all the nodes' tensors would take too long to read, some of
  // its nodes: those that name `ranks` in an incident, and others spread evenly. Call Incidents
  // first.
  History& Sample(const std::vector<uint32_t>& ranks);
  size_t nodes() const { return parts_.size(); }

  // In order of sequence, each with what became of its update. Both ends are included.
  void ForEachStep(const std::function<void(const StepRow&, Applied)>& visit, uint64_t first = 0,
                   uint64_t last = INT64_MAX);

  // The sequences for which per-tensor values remain.
  std::vector<uint64_t> RecordedSequences();
  std::vector<RankStep> Records(uint64_t sequence);
  std::optional<ClosedStep> Recorded(uint64_t sequence);

  // The trainer's number for the step before this one, whose clipped gradients it carries.
  int64_t StepBefore(const ClosedStep& step);

 private:
  friend class Stores;
  friend class Lineage;
  friend class UserValues;

  struct Part {
    Reader* reader;
    AttemptRow row;
    std::optional<Start> start;
    bool archived = false;
    std::vector<uint32_t> peers = {};  // See Stores::Source.

    // From ReadIncidents.
    std::vector<uint32_t> ranks = {};  // With the peers.
    std::string host = {};
    double saw_job_die = 0;  // When this node saw the job die, if it has.
  };

  void AddPart(Part part);
  // These three are in history_nodes.cc.
  void ReadIncidents();
  // The parts whose record breaks off while another node's record goes on, or ends.
  std::vector<const Part*> SilentParts();
  void BlameSilence(std::vector<Incident>& incidents);
  void AddUnheardReading(Checkpoint& checkpoint);
  void NoteNextAttempt(const History& next);
  std::vector<Incident> WithInheritedHarm();
  // Every rank declares the checkpoints, so a few nodes speak for all.
  std::span<const Part> FirstParts() const;

  Lineage* lineage_ = nullptr;
  AttemptRow row_;
  std::vector<Part> parts_;
  std::optional<Roster> roster_;
  std::map<std::vector<size_t>, std::unique_ptr<History>> samples_;  // By their parts.

  std::vector<Incident> incidents_;  // Of the first `parts_read_` parts.
  size_t parts_read_ = 0;
  std::set<std::pair<std::string, std::string>> incident_ids_;  // With their nodes.
  std::map<uint32_t, size_t> part_of_rank_;                     // For the ranks that they name.

  std::vector<History*> stored_after_;  // In each store, the attempt that came just before it.
  size_t place_ = 0;                    // Among the Stores' attempts.
  std::optional<std::optional<Start>> start_;                // Once it has been asked for.
  std::optional<std::vector<Save>> saves_;                   // Once they have been asked for.
  std::map<int64_t, std::map<uint32_t, Snapshot>> unheard_;  // By sequence and rank.
  bool lost_saves_ = false;
  bool superseded_ = false;  // By an attempt on other nodes.
};

}  // namespace gradwatch::daemon
