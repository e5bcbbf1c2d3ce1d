#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/merge/roster.h"
#include "daemon/merge/step.h"
#include "daemon/rules/incident.h"
#include "daemon/store/sqlite.h"

namespace gradwatch::daemon {

// A row of the attempts table; schema.cc describes it.
struct AttemptRow {
  int64_t id = 0;
  std::string job;
  std::string name;
  int64_t key_hash = 0;
  std::string node;
  uint32_t world_size = 1;
  uint32_t local_ranks = 1;
  double started = 0;
  double updated = 0;
  uint64_t next_sequence = 0;
  uint64_t steps = 0;
  uint64_t overflow_steps = 0;
  bool ended = false;
  Applied last_applied = Applied::kUnknown;
  uint64_t stride = 1;
};

// Reads a store. After an error it returns what it has, and TakeStatus says so.
class Reader {
 public:
  // Sees the store as it is now, however long the reading takes and whatever a daemon writes.
  static absl::StatusOr<Reader> Open(const std::string& path);

  explicit Reader(std::shared_ptr<Database> database) : database_(std::move(database)) {}

  // Oldest first.
  std::vector<AttemptRow> Attempts();
  std::optional<AttemptRow> FindAttempt(const std::string& job, const std::string& name);

  // Adds the attempt's ranks and their tables to `roster`.
  void LoadRanks(int64_t attempt, Roster& roster);

  std::vector<Incident> Incidents(int64_t attempt);

  // Up to `limit` steps, from `sequence` on.
  std::vector<StepRow> Steps(int64_t attempt, uint64_t sequence, int64_t limit);

  // The sequences that still have records, rising.
  std::vector<uint64_t> RecordedSequences(int64_t attempt, uint64_t from = 0);

  // `roster` has been through LoadRanks.
  std::vector<RankStep> Records(int64_t attempt, uint64_t sequence, const Roster& roster);

  absl::Status TakeStatus();

 private:
  std::shared_ptr<Database> database_;
  absl::Status status_;
};

}  // namespace gradwatch::daemon
