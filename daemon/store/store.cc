#include "daemon/store/store.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/log.h"
#include "daemon/store/incident_codec.h"
#include "daemon/store/schema.h"
#include "kernels/status.h"
#include "proto/codec.h"

namespace gradwatch::daemon {
namespace {

constexpr uint64_t kInMemoryBytes = uint64_t{32} << 20;

absl::StatusOr<std::unique_ptr<Database>> OpenForWriting(const std::string& path) {
  auto database = Database::Open(path, Database::Access::kWrite);
  if (!database.ok()) return database;
  if (IsBlank(**database)) CreateSchema(**database);
  GW_RETURN_IF_ERROR(CheckSchema(**database));
  // With a write-ahead log, readers never hold up the daemon. Without a sync at each commit, power
  // loss can cost the last commits, though never the file.
  (*database)->Script(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF; "
      "PRAGMA journal_size_limit = 16777216");
  GW_RETURN_IF_ERROR((*database)->TakeStatus());
  return database;
}

absl::Status About(const std::string& what, const absl::Status& status) {
  return {status.code(), absl::StrCat("cannot use ", what, ": ", status.message())};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& folder, uint64_t max_bytes) {
  const std::string what = "the data folder " + folder;
  if (const absl::Status status = MakeFolder(folder); !status.ok()) return About(what, status);
  absl::StatusOr<FileLock> lock = FileLock::Take(std::filesystem::path(folder) / "lock");
  if (!lock.ok()) return About(what, lock.status());

  const std::string path = std::filesystem::absolute(folder) / kStoreFile;
  auto database = OpenForWriting(path);
  const bool damaged = absl::IsDataLoss(database.status());
  if (damaged) {
    Log(absl::StrCat(path, " is damaged (", database.status().message(),
                     "). It is left as it is; alerts go on, but nothing is saved until it is moved "
                     "away and the daemon restarted."));
    database = OpenForWriting(":memory:");
    max_bytes = std::min(max_bytes, kInMemoryBytes);
  }
  if (!database.ok()) return About(path, database.status());
  return std::unique_ptr<Store>(
      new Store(*std::move(lock), path, *std::move(database), max_bytes, damaged));
}

Store::Store(FileLock lock, std::string path, std::shared_ptr<Database> database,
             uint64_t max_bytes, bool in_memory)
    : lock_(std::move(lock)),
      path_(std::move(path)),
      database_(std::move(database)),
      reader_(database_),
      max_bytes_(max_bytes),
      in_memory_(in_memory) {}

Store::~Store() {
  // A single file can be copied, and read from a folder that cannot be written.
  if (!damaged_) database_->Script("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE");
}

void Store::Begin() {
  // Writing to a damaged file could destroy what can still be recovered from it.
  if (damaged_) database_->Script("PRAGMA query_only = ON");
  database_->Run("BEGIN");
}

void Store::Put(AttemptRow& a) {
  if (a.id == 0) {
    a.id = database_->Scalar(
        "INSERT INTO attempts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0, 0, 0, 0, 0, 0, 1) RETURNING id",
        a.job, a.name, a.key_hash, a.node, a.world_size, a.local_ranks, a.started);
  }
  database_->Run(
      "UPDATE attempts SET updated = ?, next_sequence = ?, steps = ?, overflow_steps = ?, "
      "ended = ?, last_applied = ?, stride = ? WHERE id = ?",
      a.updated, a.next_sequence, a.steps, a.overflow_steps, a.ended, a.last_applied, a.stride,
      a.id);
}

void Store::Put(int64_t attempt, const Rank& rank) {
  database_->Run("INSERT OR REPLACE INTO ranks VALUES (?, ?, ?, ?, ?, ?, ?)", attempt, rank.number,
                 rank.host, rank.device, rank.next_sequence, rank.dropped,
                 rank.goodbye.has_value());
}

void Store::PutTable(int64_t attempt, const Rank& rank) {
  const std::string table = EncodeTable(rank.table);
  database_->Run("INSERT OR REPLACE INTO tensor_tables VALUES (?, ?, ?)", attempt, rank.number,
                 Blob{table});
}

void Store::Put(int64_t attempt, const StepRow& step) {
  int64_t flags = 0;
  for (size_t bit = 0; bit < std::size(kStepFlags); ++bit) {
    flags |= static_cast<int64_t>(step.*kStepFlags[bit]) << bit;
  }
  database_->Run("INSERT OR IGNORE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", attempt,
                 step.sequence, step.step, step.time, step.loss, step.grad_norm, step.loss_scale,
                 step.learning_rate, flags, step.previous_applied);
}

void Store::Put(int64_t attempt, const Incident& incident) {
  database_->Run(
      "INSERT INTO incidents VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET data = excluded.data",
      incident.id, attempt, EncodeIncident(incident));
  KeepFlightRecord(*database_, attempt, incident);
}

void Store::PutRecord(int64_t attempt, uint64_t sequence, uint32_t rank, std::string_view record) {
  database_->Run("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", attempt, sequence, rank,
                 Blob{record});
}

uint64_t Store::Thin(AttemptRow& attempt, uint64_t from, uint64_t bytes_per_step) {
  return ThinRecords(*database_, attempt, from, bytes_per_step, max_bytes_);
}

bool Store::Commit() {
  const uint64_t bytes = EvictDownTo(*database_, max_bytes_);
  database_->EndTransaction();
  const absl::Status status = database_->TakeStatus();
  if (status.ok()) bytes_ = bytes;
  damaged_ |= absl::IsDataLoss(status);
  if (std::exchange(failing_, !status.ok()) != failing_) {
    Log(failing_ ? absl::StrCat("cannot write ", path_, ": ", status.message(),
                                ". Alerts go on, but steps are not being saved.")
                 : absl::StrCat("writing ", path_, " again"));
  }
  return status.ok();
}

}  // namespace gradwatch::daemon
