#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/incidents/checkpoints.h"
#include "daemon/incidents/safe_step.h"
#include "daemon/store/reader.h"
#include "daemon/store/source_pool.h"

namespace gradwatch::daemon {

// One attempt, put together from every store that has a part of it. Records are merged by the
// daemon's own code, so the result is what one daemon would have made of all ranks.
class History {
 public:
  const AttemptRow& row() const { return row_; }
  const Roster& roster();

  // An episode that several nodes saw is one incident, with the best origin among them.
  std::vector<Incident> Incidents();

  // Empty if no harm stands.
  std::optional<SafeStep> Safe();

  // Newest first. Whether they still exist is for the caller to see.
  std::vector<Checkpoint> SafeCheckpoints();

  // Those of kHashedStepsInAnswer steps from `sequence` on.
  Reader::Hashes Hashes(uint64_t sequence);

  // If all the nodes' tensors would take too long to read, some of the nodes: those that name
  // `ranks` in an incident, and others spread evenly. Otherwise all. Call Incidents first.
  History& Sample(const std::vector<uint32_t>& ranks);
  size_t nodes() const { return parts_.size(); }

  // In order of sequence, each with what became of its update. Both ends are included.
  void ForEachStep(const std::function<void(const StepRow&, Applied)>& visit, uint64_t first = 0,
                   uint64_t last = INT64_MAX);

  // The sequences for which per-tensor values remain.
  std::vector<uint64_t> RecordedSequences();
  std::optional<ClosedStep> Recorded(uint64_t sequence);

  // The trainer's number for the step before this one, whose clipped gradients it carries.
  int64_t StepBefore(const ClosedStep& step);

 private:
  friend class Archive;

  struct Part {
    Reader* reader;
    AttemptRow row;
  };

  void AddPart(Reader& reader, const AttemptRow& row);
  void ReadIncidents();
  std::vector<Incident> MergedIncidents();
  void NoteNextAttempt(const History& next);
  Past ReadPast();
  std::vector<Checkpoint> Checkpoints();
  std::vector<RankStep> Records(uint64_t sequence);

  AttemptRow row_;
  std::vector<Part> parts_;
  std::optional<Roster> roster_;
  std::map<std::vector<size_t>, std::unique_ptr<History>> samples_;  // By their parts.

  std::vector<Incident> incidents_;  // Of the first `parts_read_` parts.
  size_t parts_read_ = 0;
  std::set<std::string> incident_ids_;
  std::map<uint32_t, size_t> part_of_rank_;  // For the ranks that they name.

  std::vector<History*> stored_after_;  // In each store, the attempt that came just before it.
  History* earlier_ = nullptr;          // The job's previous attempt that took a step.
  History* later_ = nullptr;            // Its next attempt.
  bool superseded_ = false;             // By an attempt on other nodes.
};

// The stores of one or more nodes, as the commands read them.
class Archive {
 public:
  struct Source {
    std::string name;  // For errors.
    SourcePool::Opener open;
  };

  // Reads the store in each folder, those in its subfolders, and `others`.
  static absl::StatusOr<std::unique_ptr<Archive>> Open(const std::vector<std::string>& folders,
                                                       const std::vector<Source>& others = {});

  // Oldest first. The order within a store counts for more than the clock, which may be set back.
  const std::vector<std::unique_ptr<History>>& attempts() const { return attempts_; }

  // Whether everything asked for so far could be read.
  absl::Status TakeStatus();

 private:
  absl::Status Add(const Source& source, bool with_incidents);
  void Order();

  SourcePool pool_;
  std::vector<std::pair<std::string, std::unique_ptr<Reader>>> readers_;
  std::vector<std::unique_ptr<History>> attempts_;
  std::map<std::pair<std::string, std::string>, History*> by_name_;
};

}  // namespace gradwatch::daemon
