#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/incidents/incident.h"
#include "daemon/merge/roster.h"
#include "daemon/merge/snapshot.h"
#include "daemon/merge/step.h"
#include "daemon/merge/step_hash.h"
#include "daemon/store/attempt_row.h"
#include "daemon/store/source.h"
#include "daemon/store/start.h"

namespace gradwatch::daemon {

// Reads a store. After an error it returns what it has, and TakeStatus says so.
class Reader {
 public:
  explicit Reader(std::unique_ptr<StoreSource> source) : source_(std::move(source)) {}

  // Oldest first, and without their key_hash.
  std::vector<AttemptRow> Attempts();

  // Adds what `roster` lacks of the attempt's ranks.
  enum class Catalogs { kWith, kWithout };
  void LoadRanks(int64_t attempt, Roster& roster, Catalogs catalogs = Catalogs::kWith);

  // Without their safe steps, which depend on other nodes' incidents and on other attempts.
  std::vector<Incident> Incidents(const AttemptRow& attempt);

  // Up to `limit` steps from `sequence` on, and kStepsInAnswer at most.
  std::vector<StepRow> Steps(int64_t attempt, uint64_t sequence, uint64_t limit);

  // The sequences that still have records, rising.
  std::vector<uint64_t> RecordedSequences(int64_t attempt, uint64_t from = 0);

  // `roster` has been through LoadRanks. Records that have arrived since then are left out.
  std::vector<RankStep> Records(int64_t attempt, uint64_t sequence, const Roster& roster);

  // The checkpoints in the order in which they were declared. A checkpoint may be listed several
  // times. Those of an older release have no sequence.
  struct Saves {
    std::vector<Checkpoint> checkpoints;
    bool some_lost = false;  // Others were declared while the disk was full.
  };
  Saves SavesOf(int64_t attempt);

  // By attempt. An attempt that has taken no step, or is an older release's, has no Start.
  std::map<int64_t, Start> Starts(int64_t only = 0);

  // The points whose weights have this digest, each with its attempt.
  std::vector<std::pair<int64_t, Point>> Matches(uint64_t digest);

  // The latest points that have a snapshot, newest first.
  std::vector<Point> Points(int64_t attempt, uint64_t limit);

  // The snapshots of the weights after one step, by whether they were read at a save.
  std::map<bool, Snapshot> Snapshots(int64_t attempt, int64_t sequence);

  // Adds the hashes of kHashedStepsInAnswer steps from `sequence` on: by sequence, then by rank.
  using Hashes = std::map<uint64_t, std::map<uint32_t, StepHash>>;
  void LoadHashes(int64_t attempt, uint64_t sequence, Hashes& hashes);

  // Adds the next answer to kAskScalars or kAskNotes: by sequence, then by rank. Returns the last
  // sequence in it, if there is any.
  using RankRows = std::map<int64_t, std::map<uint32_t, std::string>>;
  std::optional<int64_t> LoadRows(const Question& question, int64_t attempt, int64_t sequence,
                                  RankRows& rows);

  absl::Status TakeStatus() { return std::exchange(status_, absl::OkStatus()); }

 private:
  void Ask(const Question& question, const StoreSource::Arguments& arguments,
           const StoreSource::Visit& visit);

  std::unique_ptr<StoreSource> source_;
  absl::Status status_;
};

}  // namespace gradwatch::daemon
