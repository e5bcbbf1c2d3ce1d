// The store's format. Within a version, columns, JSON keys and flag bits are only ever added. Any
// other change raises kStoreVersion and comes with a migration.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "daemon/merge/step.h"
#include "daemon/store/sqlite.h"

namespace gradwatch::daemon {

inline constexpr int64_t kStoreVersion = 1;
inline constexpr char kStoreFile[] = "gradwatch.db";
inline constexpr char kRecordFile[] = "gradwatch.records";
inline constexpr char kLockFile[] = "lock";

// What a daemon shows on its lock.
enum LockFlag { kDaemonRuns, kDaemonStores };

// Where the record file's last hole ends.
inline constexpr int64_t kEndOfRecordFile = int64_t{1} << 62;

// The bits of steps.flags, from the lowest.
inline constexpr bool StepRow::*kStepFlags[] = {
    &StepRow::bad_gradient, &StepRow::bad_loss, &StepRow::bad_parameter, &StepRow::guarded,
    &StepRow::relative,     &StepRow::partial,  &StepRow::after_gap};

// Whether the database has nothing in it yet.
bool IsBlank(Database& database);

void CreateSchema(Database& database);

// The record file's tables, which a store of release 0.1 lacks.
bool HasFiledRecords(Database& database);
void AddFiledRecords(Database& database);

// A store of release 0.1 also lacks the tables for checkpoints, hashes, scalars, notes, owners and
// lines of descent.
bool HasTable(Database& database, const std::string& name);
void AddLaterTables(Database& database);

// Release 0.1 had large pages, and each commit writes a few pages whole. Repaging rewrites the
// file.
bool HasSmallPages(Database& database);
void Repage(Database& database);

// FailedPrecondition for another program's database, or a newer release's.
absl::Status CheckSchema(Database& database);
absl::Status CheckStoreVersion(int64_t version);

// Reads the whole file. DataLoss if it is damaged.
absl::Status CheckPages(Database& database);

}  // namespace gradwatch::daemon
