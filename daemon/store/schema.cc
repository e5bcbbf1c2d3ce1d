#include "daemon/store/schema.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace gradwatch::daemon {
namespace {

constexpr int64_t kApplicationId = 0x67726164;  // "grad"
constexpr int64_t kPageBytes = 512;

constexpr char kTables[] = R"sql(
CREATE TABLE attempts (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  job TEXT NOT NULL,
  name TEXT NOT NULL,
  key_hash INTEGER NOT NULL,
  node TEXT NOT NULL,
  world_size INTEGER NOT NULL,
  local_ranks INTEGER NOT NULL,
  started REAL NOT NULL,
  updated REAL NOT NULL,
  next_sequence INTEGER NOT NULL,  -- Steps before it have closed.
  steps INTEGER NOT NULL,
  overflow_steps INTEGER NOT NULL,
  ended INTEGER NOT NULL,          -- 1 if cleanly, 2 if cut short.
  last_applied INTEGER NOT NULL,
  stride INTEGER NOT NULL,         -- Outside the ring, records remain for its multiples.
  UNIQUE (job, name));

CREATE TABLE ranks (
  attempt INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  host TEXT NOT NULL,
  device TEXT NOT NULL,
  next_sequence INTEGER NOT NULL,
  dropped INTEGER NOT NULL,
  said_goodbye INTEGER NOT NULL,   -- The same.
  PRIMARY KEY (attempt, rank)) WITHOUT ROWID;

CREATE TABLE tensor_tables (
  attempt INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  data BLOB NOT NULL,              -- A gradwatch.v1.Batch with only `tensors`.
  UNIQUE (attempt, rank));

CREATE TABLE steps (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  step INTEGER NOT NULL,
  time REAL NOT NULL,
  loss REAL,                       -- SQLite has no NaN: it is NULL, with the bad_loss flag.
  grad_norm REAL,
  loss_scale REAL,
  learning_rate REAL,
  flags INTEGER NOT NULL,
  previous_applied INTEGER NOT NULL,
  PRIMARY KEY (attempt, sequence)) WITHOUT ROWID;

-- The ring of the latest steps, the flight records, and the thinned history. Large records are in
-- filed_records instead.
CREATE TABLE records (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  data BLOB NOT NULL,              -- A gradwatch.v1.Step.
  UNIQUE (attempt, sequence, rank));

-- Ranges of sequences whose records an incident keeps.
CREATE TABLE flights (
  attempt INTEGER NOT NULL,
  first INTEGER NOT NULL,
  last INTEGER NOT NULL,
  PRIMARY KEY (attempt, last, first)) WITHOUT ROWID;

CREATE TABLE incidents (
  id TEXT NOT NULL UNIQUE,
  attempt INTEGER NOT NULL,
  data TEXT NOT NULL);             -- JSON.
CREATE INDEX incidents_by_attempt ON incidents (attempt);
)sql";

constexpr char kFiledRecords[] = R"sql(
CREATE TABLE filed_records (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  size INTEGER NOT NULL,
  checksum INTEGER NOT NULL,
  extents BLOB NOT NULL,           -- Its places in the record file: pairs of 64-bit offsets.
  PRIMARY KEY (attempt, sequence, rank)) WITHOUT ROWID;

-- The record file's free places. No two touch.
CREATE TABLE holes (
  end INTEGER PRIMARY KEY,
  start INTEGER NOT NULL);
)sql";

constexpr char kLaterTables[] = R"sql(
-- Those of release 0.2, which have no seals. Rows are no longer added.
CREATE TABLE IF NOT EXISTS checkpoints (
  attempt INTEGER NOT NULL,
  path BLOB NOT NULL,
  step INTEGER NOT NULL,
  UNIQUE (attempt, path));

CREATE TABLE IF NOT EXISTS hashes (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  data BLOB NOT NULL,              -- A StepHash: nine little-endian 32-bit numbers.
  PRIMARY KEY (attempt, sequence, rank)) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS scalars (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  data BLOB NOT NULL,              -- A gradwatch.v1.Step with only `scalars`.
  UNIQUE (attempt, sequence, rank));

CREATE TABLE IF NOT EXISTS notes (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  rank INTEGER NOT NULL,
  data BLOB NOT NULL,              -- Text.
  UNIQUE (attempt, sequence, rank));

CREATE TABLE IF NOT EXISTS saves (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,
  path BLOB NOT NULL,
  data BLOB NOT NULL,              -- A gradwatch.v1.Checkpoint.
  UNIQUE (attempt, sequence, path));

CREATE TABLE IF NOT EXISTS snapshots (
  attempt INTEGER NOT NULL,
  sequence INTEGER NOT NULL,       -- Of the step that left these weights; -1 for the attempt's start.
  at_save INTEGER NOT NULL,        -- 0 if they were read at the next vote, or at the end.
  step INTEGER NOT NULL,
  digest INTEGER NOT NULL,         -- 0 if it says nothing of descent.
  ranks INTEGER NOT NULL,
  state_read INTEGER NOT NULL,
  rates BLOB NOT NULL,             -- Doubles.
  tensors BLOB,                    -- Each a Snapshot::Tensor. Retention may delete them.
  UNIQUE (attempt, sequence, at_save));
CREATE INDEX IF NOT EXISTS snapshots_by_digest ON snapshots (digest);

CREATE TABLE IF NOT EXISTS owners (
  attempt INTEGER PRIMARY KEY,
  owner TEXT NOT NULL);

-- The signals that could not be read in the attempt.
CREATE TABLE IF NOT EXISTS unseen (
  attempt INTEGER NOT NULL,
  signal TEXT NOT NULL,
  PRIMARY KEY (attempt, signal)) WITHOUT ROWID;

-- start.h describes the columns.
CREATE TABLE IF NOT EXISTS starts (
  attempt INTEGER PRIMARY KEY,
  first_step INTEGER NOT NULL,
  numbered INTEGER NOT NULL,
  step_offset INTEGER NOT NULL,
  names INTEGER NOT NULL,
  digest INTEGER NOT NULL,
  loaded BLOB NOT NULL,
  launch TEXT NOT NULL,
  suspect INTEGER,
  parent_job TEXT NOT NULL,        -- Empty if it has no parent.
  parent TEXT NOT NULL,
  parent_sequence INTEGER NOT NULL,
  parent_step INTEGER NOT NULL,
  proven INTEGER NOT NULL,
  goes_on INTEGER NOT NULL);
)sql";

// With auto_vacuum the file can shrink, and so leave its share of the cap to the record file.
void ChooseLayout(Database& database) {
  database.Script(
      absl::StrCat("PRAGMA page_size = ", kPageBytes, "; PRAGMA auto_vacuum = INCREMENTAL")
          .c_str());
}

}  // namespace

bool IsBlank(Database& database) {
  Query tables = database.Select("SELECT count(*) FROM sqlite_master");
  return tables.Next() && tables.row().Integer(0) == 0;
}

void CreateSchema(Database& database) {
  ChooseLayout(database);
  database.Script("BEGIN");
  database.Script(kTables);
  database.Script(absl::StrCat("PRAGMA application_id = ", kApplicationId,
                               "; PRAGMA user_version = ", kStoreVersion)
                      .c_str());
  database.EndTransaction();
}

bool HasTable(Database& database, const std::string& name) {
  return database.Scalar("SELECT count(*) FROM sqlite_master WHERE name = ?", name) > 0;
}

bool HasFiledRecords(Database& database) { return HasTable(database, "filed_records"); }

void AddLaterTables(Database& database) { database.Script(kLaterTables); }

void AddFiledRecords(Database& database) {
  database.Script("BEGIN");
  database.Script(kFiledRecords);
  database.Run("INSERT INTO holes VALUES (?, 0)", kEndOfRecordFile);
  database.EndTransaction();
}

bool HasSmallPages(Database& database) {
  return database.Scalar("SELECT page_size FROM pragma_page_size") == kPageBytes;
}

void Repage(Database& database) {
  database.Script("PRAGMA journal_mode = DELETE");
  ChooseLayout(database);
  database.Script("VACUUM");
}

absl::Status CheckSchema(Database& database) {
  const int64_t application = database.Scalar("PRAGMA application_id");
  const int64_t version = database.Scalar("PRAGMA user_version");
  GW_RETURN_IF_ERROR(database.TakeStatus());
  if (application != kApplicationId) {
    return absl::FailedPreconditionError("it is not a gradwatch store");
  }
  return CheckStoreVersion(version);
}

absl::Status CheckStoreVersion(int64_t version) {
  if (version <= kStoreVersion) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("it has store format ", version,
                   ", from a newer gradwatch; this one reads up to ", kStoreVersion));
}

absl::Status CheckPages(Database& database) {
  Query check = database.Select("PRAGMA quick_check(1)");
  // Only its findings on pages count: SQLite 3.40 also reports nulls in `flights` that are not
  // there.
  if (check.Next() && check.row().Bytes(0).starts_with("*** in database")) {
    return absl::DataLossError("its pages do not fit together");
  }
  return database.TakeStatus();
}

}  // namespace gradwatch::daemon
