#include "daemon/store/store.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "daemon/store/incident_codec.h"
#include "daemon/store/mounts.h"
#include "daemon/store/schema.h"
#include "proto/codec.h"
#include "proto/unheard_file.h"

namespace gradwatch::daemon {
namespace {

constexpr uint64_t kInMemoryBytes = uint64_t{32} << 20;
// On a disk that is nearly full, some commits fit and others do not. That is one failure.
constexpr Seconds kRecoveryTime = 2;
// Beside a record: its step, its index entries, and perhaps an incident.
constexpr uint64_t kBytesForRows = 1024;

// Whether checking or rewriting the store would delay the daemon's start by more than a second.
bool IsLarge(const std::string& path) {
  constexpr uintmax_t kLargeBytes = uintmax_t{32} << 20;
  std::error_code error;
  return std::filesystem::file_size(path, error) > kLargeBytes && !error;
}

absl::StatusOr<std::unique_ptr<Database>> OpenForWriting(const std::string& path, bool large) {
  auto database = Database::Open(path, Database::Access::kWrite);
  if (!database.ok()) return database;
  if (IsBlank(**database)) CreateSchema(**database);
  GW_RETURN_IF_ERROR(CheckSchema(**database));
  if (!large) {
    GW_RETURN_IF_ERROR(CheckPages(**database));
    if (!HasSmallPages(**database)) Repage(**database);
    // With no room, or with a reader, the file stays as it was.
    (*database)->TakeStatus().IgnoreError();
  }
  // With a write-ahead log, readers never hold up the daemon. Without a sync at each commit, power
  // loss can cost the last commits, though never the file.
  (*database)->Script(
      "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF; "
      "PRAGMA journal_size_limit = 16777216");
  if (!HasFiledRecords(**database)) AddFiledRecords(**database);
  AddLaterTables(**database);
  GW_RETURN_IF_ERROR((*database)->TakeStatus());
  return database;
}

void LogUnusable(const std::string& path, const absl::Status& status) {
  const bool damaged = absl::IsDataLoss(status);
  Log(absl::StrCat(path, damaged ? " is damaged (" : " cannot be written (", status.message(),
                   "). It is left as it is; alerts go on, but nothing is saved until ",
                   damaged ? "its folder is moved away" : "there is room",
                   " and the daemon restarted."));
}

absl::Status About(const std::string& what, const absl::Status& status) {
  return {status.code(), absl::StrCat("cannot use ", what, ": ", status.message())};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& folder, uint64_t max_bytes) {
  const std::string what = "the data folder " + folder;
  if (const std::optional<std::string> type = NetworkFileSystemOf(folder)) {
    return About(what, absl::FailedPreconditionError(absl::StrCat(
                           "it is on a network file system (", *type,
                           "); give --data a local disk, and copy it when the daemon has ended")));
  }
  const std::string path = std::filesystem::absolute(folder) / kStoreFile;
  const bool large = IsLarge(path);
  std::optional<FileLock> lock;
  auto database = [&]() -> absl::StatusOr<std::unique_ptr<Database>> {
    GW_RETURN_IF_ERROR(MakeFolder(folder));
    absl::StatusOr<FileLock> taken = FileLock::Take(std::filesystem::path(folder) / kLockFile);
    if (!taken.ok()) return taken.status();
    lock.emplace(*std::move(taken));
    MakePrivateFile(path);  // SQLite gives its other files the same mode.
    for (const std::string& other : {path + "-wal", path + "-shm", folder + "/" + kRecordFile}) {
      chmod(other.c_str(), 0600);
    }
    return OpenForWriting(path, large);
  }();
  const bool in_memory =
      absl::IsDataLoss(database.status()) || absl::IsResourceExhausted(database.status());
  if (in_memory) {
    LogUnusable(path, database.status());
    database = OpenForWriting(":memory:", /*large=*/false);
    max_bytes = std::min(max_bytes, kInMemoryBytes);
  }
  if (!database.ok()) return About(lock ? path : what, database.status());
  std::unique_ptr<Store> store(
      new Store(std::move(lock), path, *std::move(database), max_bytes, in_memory));
  if (large && !in_memory) {
    auto second = Database::Open(path, Database::Access::kRead);
    if (!second.ok()) return About(path, second.status());
    store->check_.emplace(*std::move(second));
  }
  return store;
}

Store::Store(std::optional<FileLock> lock, std::string path, std::shared_ptr<Database> database,
             uint64_t max_bytes, bool in_memory)
    : lock_(std::move(lock)),
      path_(std::move(path)),
      database_(std::move(database)),
      record_file_(*database_, std::filesystem::path(path_).replace_filename(kRecordFile)),
      reader_(SourceOf(database_, path_)),
      max_bytes_(max_bytes),
      in_memory_(in_memory),
      // A database with large pages cannot shrink, so the two files would take twice the cap.
      files_records_(!in_memory && HasSmallPages(*database_)) {
  ShowHealth();
}

void Store::ShowHealth() const {
  if (!lock_) return;
  lock_->SetFlag(kDaemonStores, healthy());
  lock_->SetFlag(kDaemonRuns, true);
}

std::string Store::folder() const { return std::filesystem::path(path_).parent_path(); }

Store::~Store() {
  HeedCheck();
  check_.reset();
  // Without a write-ahead log, the store can be read from a folder that cannot be written.
  if (database_->damaged()) return;
  database_->Script(
      "PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA journal_mode = DELETE");
}

template <class... Values>
std::vector<AttemptRow> Store::SelectAttempts(const char* sql, const Values&... values) {
  std::vector<AttemptRow> rows;
  for (Query query = database_->Select(sql, values...); query.Next();) {
    rows.push_back(AttemptRow::From(query.row()));
  }
  for (AttemptRow& row : rows) {
    Query owner = database_->Select("SELECT owner FROM owners WHERE attempt = ?", row.id);
    if (owner.Next()) row.owner = owner.row().Text(0);
  }
  // Outside a transaction, the next commit meets the same fault, and logs it.
  if (!database_->in_transaction()) database_->TakeStatus().IgnoreError();
  return rows;
}

std::optional<AttemptRow> Store::FindAttempt(const std::string& job, const std::string& name) {
  const auto rows = SelectAttempts("SELECT * FROM attempts WHERE job = ? AND name = ?", job, name);
  return rows.empty() ? std::nullopt : std::optional(rows.front());
}

std::vector<AttemptRow> Store::UnsettledAttempts(const std::string& job) {
  return SelectAttempts(
      "SELECT * FROM attempts a WHERE job = ? AND (NOT ended OR EXISTS (SELECT 1 FROM incidents "
      "WHERE attempt = a.id AND instr(data, '\"open\":true'))) ORDER BY id",
      job);
}

bool Store::HasLaterAttempt(const AttemptRow& attempt) {
  return attempt.id != 0 &&
         std::ranges::any_of(SelectAttempts("SELECT * FROM attempts WHERE job = ? AND id > ?",
                                            attempt.job, attempt.id),
                             [&](const AttemptRow& later) { return later.HasJobOf(attempt); });
}

std::optional<Start> Store::StartOf(int64_t attempt) {
  const std::map<int64_t, Start> starts = reader_.Starts(attempt);
  return starts.empty() ? std::nullopt : std::optional(starts.begin()->second);
}

absl::StatusOr<std::shared_ptr<Stores>> Store::OpenStores(const Inspect& inspect,
                                                          std::vector<Stores::Source> others) {
  const bool is_plain = others.empty();
  if (std::shared_ptr<Stores> held = stores_.lock(); held && is_plain) return held;
  auto opened = Stores::OpenAround(folder(), {path_, [this] { return OpenSource(); }}, inspect,
                                   std::move(others));
  if (!opened.ok()) return opened.status();
  const std::shared_ptr<Stores> stores = *std::move(opened);
  if (is_plain) stores_ = stores;
  return stores;
}

void Store::HeedCheck() {
  if (!check_ || !check_->done()) return;
  if (const absl::Status& found = check_->result(); absl::IsDataLoss(found)) {
    LogUnusable(path_, found);
    database_->Fail(found);
    database_->TakeStatus().IgnoreError();
    failed_at_ = Now();
    ShowHealth();
  }
  check_.reset();
}

void Store::Begin() {
  HeedCheck();
  database_->Run("BEGIN");
}

void Store::Put(AttemptRow& a) {
  const auto update = [&] {
    return database_->Run(
        "UPDATE attempts SET updated = ?, next_sequence = ?, steps = ?, overflow_steps = ?, "
        "ended = ?, last_applied = ?, stride = ? WHERE id = ?",
        a.updated, a.next_sequence, a.steps, a.overflow_steps, a.end, a.last_applied, a.stride,
        a.id);
  };
  if (a.id != 0 && update() > 0) return;
  // The attempt is new, or was deleted to make room and has more to say.
  const int64_t id = database_->Scalar(
      "INSERT INTO attempts VALUES (nullif(?, 0), ?, ?, ?, ?, ?, ?, ?, 0, 0, 0, 0, 0, 0, 1) "
      "RETURNING id",
      a.id, a.job, a.name, a.key_hash, a.node, a.world_size, a.local_ranks, a.started);
  if (a.id == 0) a.id = id;
  database_->Run("INSERT OR REPLACE INTO owners VALUES (?, ?)", a.id, a.owner);
  update();
}

void Store::PutUnseen(const AttemptRow& attempt) {
  for (const std::string& signal : attempt.unseen) {
    database_->Run("INSERT OR IGNORE INTO unseen VALUES (?, ?)", attempt.id, signal);
  }
}

void Store::Put(int64_t attempt, const Rank& rank) {
  database_->Run("INSERT OR REPLACE INTO ranks VALUES (?, ?, ?, ?, ?, ?, ?)", attempt, rank.number,
                 rank.host, rank.device, rank.next_sequence, rank.dropped, EndOf(rank));
}

void Store::PutCatalog(int64_t attempt, const Rank& rank) {
  const std::string catalog = EncodeCatalog(rank.catalog);
  unmeasured_bytes_ += catalog.size();
  database_->Run("INSERT OR REPLACE INTO tensor_tables VALUES (?, ?, ?)", attempt, rank.number,
                 Blob{catalog});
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
  has_records_ = true;
  unmeasured_bytes_ += record.size() + kBytesForRows;
  if (files_records_ && record.size() >= RecordFile::kBlockBytes) {
    return record_file_.Put(attempt, sequence, rank, record);
  }
  database_->Run("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", attempt, sequence, rank,
                 Blob{record});
}

void Store::Put(int64_t attempt, uint64_t sequence, uint32_t rank, const StepHash& hash) {
  database_->Run("INSERT OR IGNORE INTO hashes VALUES (?, ?, ?, ?)", attempt, sequence, rank,
                 Blob{{reinterpret_cast<const char*>(&hash), sizeof(hash)}});
}

void Store::PutUserValues(int64_t attempt, uint32_t rank, const StepRecord& record) {
  const auto put = [&](const char* sql, const std::string& data) {
    unmeasured_bytes_ += data.size();
    database_->Run(sql, attempt, record.sequence, rank, Blob{data});
  };
  if (!record.notes.empty()) put("INSERT OR IGNORE INTO notes VALUES (?, ?, ?, ?)", record.notes);
  if (record.scalars.empty()) return;
  put("INSERT OR IGNORE INTO scalars VALUES (?, ?, ?, ?)", EncodeStep({.scalars = record.scalars}));
}

void Store::Put(int64_t attempt, const Start& start) {
  const Descent descent = start.descent.value_or(Descent{});
  database_->Run(
      "INSERT OR REPLACE INTO starts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", attempt,
      start.first_step, start.numbered, start.step_offset, start.names, start.digest,
      Blob{start.loaded}, start.launch, start.suspect, descent.job, descent.attempt,
      descent.at.sequence, descent.at.step, descent.proven, descent.goes_on);
}

void Store::Put(int64_t attempt, const Checkpoint& checkpoint) {
  const std::string data = EncodeCheckpoint(checkpoint);
  unmeasured_bytes_ += 3 * data.size();
  database_->Run(
      "INSERT INTO saves VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET data = excluded.data",
      attempt, checkpoint.sequence, Blob{checkpoint.path}, Blob{data});
}

void Store::Delete(int64_t attempt, const Checkpoint& checkpoint, bool keeps_step) {
  database_->Run("DELETE FROM saves WHERE attempt = ? AND sequence = ? AND path = ?", attempt,
                 checkpoint.sequence, Blob{checkpoint.path});
  if (keeps_step || checkpoint.sequence < 0) return;
  database_->Run("DELETE FROM snapshots WHERE attempt = ? AND sequence = ?", attempt,
                 checkpoint.sequence);
}

void Store::Put(int64_t attempt, const Reading& reading) {
  const auto blob = [](const auto& items) {
    return Blob{{reinterpret_cast<const char*>(items.data()), std::span(items).size_bytes()}};
  };
  const Snapshot& snapshot = reading.snapshot;
  unmeasured_bytes_ += blob(snapshot.tensors).bytes.size();
  database_->Run("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", attempt,
                 reading.at.sequence, reading.at_save, reading.at.step, reading.digest,
                 snapshot.ranks, snapshot.state_read, blob(snapshot.rates), blob(snapshot.tensors));
}

uint64_t Store::Thin(AttemptRow& attempt, uint64_t from, uint64_t bytes_per_step) {
  return ThinRecords(*database_, record_file_, attempt, from, bytes_per_step, max_bytes_);
}

bool Store::Commit() {
  // Measuring the store costs as much as a small commit, so it waits for some growth or some time.
  const bool measures = unmeasured_bytes_ > max_bytes_ / 256 || Now() - measured_at_ > 1;
  const Evicted evicted =
      measures ? EvictDownTo(*database_, record_file_, max_bytes_) : Evicted{bytes_};
  if (measures) {
    unmeasured_bytes_ = 0;
    measured_at_ = Now();
  }
  database_->EndTransaction();
  const absl::Status status = database_->TakeStatus();
  if (status.ok()) bytes_ = evicted.bytes_left;
  if (status.ok() && evicted.any) {
    for (const int64_t each : evicted.attempts) std::remove(UnheardFile(folder(), each).c_str());
    record_file_.Shrink(max_bytes_ / 8);
    database_->TakeStatus().IgnoreError();
  }
  if (bytes_ > max_bytes_ && !in_memory_ && !std::exchange(said_too_small_, true)) {
    Log(absl::StrCat("--max-size is too small for the running jobs: the store takes ", bytes_,
                     " bytes, not ", max_bytes_,
                     ". Their incidents are kept, but few of their tensors are."));
  }
  const bool saved_records = std::exchange(has_records_, false) && status.ok();
  if (!status.ok() && !std::exchange(failed_at_, Now())) {
    Log(absl::StrCat("cannot write ", path_, ": ", status.message(),
                     ". Alerts go on, but steps are not being saved."));
    ShowHealth();
  } else if (saved_records && failed_at_ && Now() - *failed_at_ > kRecoveryTime) {
    failed_at_.reset();
    Log(absl::StrCat("writing ", path_, " again"));
    ShowHealth();
  }
  return status.ok();
}

}  // namespace gradwatch::daemon
