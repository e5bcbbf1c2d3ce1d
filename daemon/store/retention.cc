#include "daemon/store/retention.h"

#include <algorithm>

namespace gradwatch::daemon {
namespace {

constexpr uint64_t kMaxHistorySteps = 1000;
constexpr uint64_t kHistoriesPerStore = 8;

struct Eviction {
  const char* sql;
  bool filed = false;  // It is for RecordFile::Delete.
};

#define GW_IN_FLIGHT                                                                          \
  "EXISTS (SELECT 1 FROM flights f WHERE f.attempt = r.attempt AND f.last >= r.sequence AND " \
  "f.first <= r.sequence)"

#define GW_OVER "(a.ended OR a.updated < unixepoch() - 86400)"

#define GW_DELETE_FROM(table, condition)                                                       \
  "DELETE FROM " table                                                                         \
  " WHERE (attempt, sequence, rank) IN (SELECT r.attempt, r.sequence, r.rank FROM attempts a " \
  "CROSS JOIN " table " r ON r.attempt = a.id WHERE " condition                                \
  " ORDER BY a.id, r.sequence LIMIT 8)"

#define GW_DELETE_RECORDS(condition)                                      \
  Eviction{GW_DELETE_FROM("records", condition)}, Eviction {              \
    GW_DELETE_FROM("filed_records", condition) " RETURNING extents", true \
  }

#define GW_DELETE_STEPS(condition)                                                                \
  "DELETE FROM steps WHERE (attempt, sequence) IN (SELECT s.attempt, s.sequence FROM attempts a " \
  "CROSS JOIN steps s ON s.attempt = a.id WHERE " condition                                       \
  " ORDER BY a.id, s.sequence LIMIT 500)"

#define GW_DELETE_ROWS(table, condition)                                                       \
  "DELETE FROM " table                                                                         \
  " WHERE (attempt, sequence, rank) IN (SELECT h.attempt, h.sequence, h.rank FROM attempts a " \
  "CROSS JOIN " table " h ON h.attempt = a.id WHERE " condition                                \
  " ORDER BY a.id, h.sequence LIMIT 500)"

#define GW_THIN(table)                                                                \
  "DELETE FROM " table                                                                \
  " AS r WHERE attempt = ? AND sequence >= ? AND sequence < ? AND sequence % ? != 0 " \
  "AND NOT " GW_IN_FLIGHT

// From the least valuable on, and oldest first within each.
constexpr Eviction kEvictions[] = {
    {GW_DELETE_ROWS("notes", "h.sequence < a.next_sequence - 10000")},
    {GW_DELETE_ROWS("hashes", "h.sequence < a.next_sequence - 100000")},
    GW_DELETE_RECORDS("r.sequence < a.next_sequence - 128 AND NOT " GW_IN_FLIGHT),
    GW_DELETE_RECORDS("a.ended AND NOT " GW_IN_FLIGHT),
    {GW_DELETE_ROWS("hashes", "true")},
    {GW_DELETE_ROWS("notes", "true")},
    // The snapshots' digests stay, so the lines of descent that rest on them stay too.
    {"UPDATE snapshots SET tensors = NULL WHERE rowid IN (SELECT rowid FROM snapshots WHERE "
     "tensors "
     "IS NOT NULL AND rowid < (SELECT max(rowid) - 16 FROM snapshots) ORDER BY rowid LIMIT 8)"},
    {GW_DELETE_ROWS("scalars", "h.sequence < a.next_sequence - 10000")},
    {GW_DELETE_STEPS("s.sequence < a.next_sequence - 10000")},
    GW_DELETE_RECORDS("r.sequence < a.next_sequence AND NOT " GW_IN_FLIGHT),
    GW_DELETE_RECORDS("(r.sequence < a.next_sequence OR " GW_OVER ")"),
    {"DELETE FROM tensor_tables WHERE rowid IN (SELECT t.rowid FROM tensor_tables t JOIN attempts "
     "a "
     "ON t.attempt = a.id WHERE " GW_OVER " LIMIT 8)"},
    {GW_DELETE_ROWS("scalars", "true")},
    {GW_DELETE_STEPS("true")},
};
static_assert(kRingSteps == 128);

#define GW_JOBS_IN_LINES                                                                          \
  "(SELECT job FROM attempts WHERE id IN (SELECT attempt FROM saves UNION SELECT attempt FROM "   \
  "checkpoints) UNION SELECT parent_job FROM starts WHERE proven UNION SELECT job FROM attempts " \
  "JOIN starts ON attempt = id WHERE proven)"

// An attempt is deleted whole, or it would seem to have had no incidents. Attempts with no
// incidents go first, and those with a critical incident last. The latest attempt stays. Every
// attempt of a job that has checkpoints or a line stays too, since any of them may decide which
// checkpoint is named.
constexpr char kDeleteAttempt[] =
    "DELETE FROM attempts WHERE id = (SELECT id FROM attempts a WHERE " GW_OVER
    " AND id < (SELECT max(id) FROM attempts) AND job NOT IN " GW_JOBS_IN_LINES
    " AND coalesce((SELECT max(1 + (instr(data, "
    "'\"severity\":\"critical\"') > 0)) FROM incidents WHERE attempt = a.id), 0) = ? ORDER BY id "
    "LIMIT 1) RETURNING id";
constexpr int kGradesOfAttempt = 3;

// Last, a job with checkpoints or a line is deleted whole: the job that has been over longest, if
// no other job descends from it.
constexpr char kDeleteJob[] =
    "DELETE FROM attempts WHERE job = (SELECT job FROM attempts a WHERE job NOT IN (SELECT "
    "parent_job FROM starts JOIN attempts ON attempt = id WHERE parent_job != job) GROUP BY job "
    "HAVING min(" GW_OVER
    ") AND max(id) < (SELECT max(id) FROM attempts) ORDER BY max(id) LIMIT 1) "
    "RETURNING id";

constexpr const char* kDeleteItsRows[] = {
    "DELETE FROM incidents WHERE attempt = ?",   "DELETE FROM ranks WHERE attempt = ?",
    "DELETE FROM checkpoints WHERE attempt = ?", "DELETE FROM flights WHERE attempt = ?",
    "DELETE FROM saves WHERE attempt = ?",       "DELETE FROM snapshots WHERE attempt = ?",
    "DELETE FROM starts WHERE attempt = ?",      "DELETE FROM owners WHERE attempt = ?",
    "DELETE FROM unseen WHERE attempt = ?"};

uint64_t PageBytes(Database& database) {
  return database.Scalar(
      "SELECT (page_count - freelist_count) * page_size "
      "FROM pragma_page_count, pragma_freelist_count, pragma_page_size");
}

// What is never deleted: running attempts' catalogs, their records whose step has not closed, and
// their incidents.
uint64_t PinnedBytes(Database& database) {
  return database.Scalar(
      "SELECT sum((SELECT coalesce(sum(length(data)), 0) FROM tensor_tables WHERE attempt = a.id) "
      "+ (SELECT coalesce(sum(length(data)), 0) FROM records WHERE attempt = a.id AND sequence >= "
      "a.next_sequence) + (SELECT coalesce(sum(size + ?), 0) FROM filed_records WHERE attempt = "
      "a.id AND sequence >= a.next_sequence) + (SELECT coalesce(sum(length(data)), 0) FROM "
      "incidents WHERE attempt = a.id)) FROM attempts a WHERE NOT " GW_OVER,
      RecordFile::kBlockBytes);
}

}  // namespace

void KeepFlightRecord(Database& database, int64_t attempt, const Incident& incident) {
  // A loss scaler's routine skips would fill the store; they keep only their own step.
  const bool routine = incident.severity == Severity::kInfo;
  for (const uint64_t sequence : {incident.first.sequence, incident.raised.sequence}) {
    database.Run("INSERT OR IGNORE INTO flights VALUES (?, ?, ?)", attempt,
                 sequence - (routine ? 0 : std::min(sequence, kFlightSteps)),
                 sequence + (routine ? 0 : kStepsAfterIncident));
  }
}

uint64_t ThinRecords(Database& database, RecordFile& file, AttemptRow& attempt, uint64_t from,
                     uint64_t bytes_per_step, uint64_t max_store_bytes) {
  const uint64_t end = attempt.next_sequence - std::min(attempt.next_sequence, kRingSteps);
  const uint64_t room = std::clamp<uint64_t>(
      max_store_bytes / kHistoriesPerStore / std::max<uint64_t>(bytes_per_step, 1), 1,
      kMaxHistorySteps);
  while (end / attempt.stride > room) {
    attempt.stride = NextStride(attempt.stride);
    from = 0;
  }
  if (from < end) {
    database.Run(GW_THIN("records"), attempt.id, from, end, attempt.stride);
    file.Delete(GW_THIN("filed_records") " RETURNING extents", attempt.id, from, end,
                attempt.stride);
  }
  return end;
}

Evicted EvictDownTo(Database& database, RecordFile& file, uint64_t max_bytes) {
  uint64_t filed = file.UsedBytes();
  const auto used = [&] { return filed + PageBytes(database); };
  if (const uint64_t bytes = used(); bytes <= max_bytes) return {bytes};
  // Deleting all else would not make large running jobs fit, and would leave nothing to explain
  // them with.
  const uint64_t limit = std::max(max_bytes, PinnedBytes(database) + max_bytes / 2);
  if (const uint64_t bytes = used(); bytes <= limit) return {bytes};

  // Some way below the cap, so that this is rare.
  const uint64_t target = limit - std::min(max_bytes / 16, uint64_t{16} << 20);
  for (const Eviction& eviction : kEvictions) {
    while (used() > target) {
      const uint64_t deleted =
          eviction.filed ? file.Delete(eviction.sql) : database.Run(eviction.sql);
      if (deleted == 0) break;
      if (eviction.filed) filed -= deleted;
    }
  }
  std::vector<int64_t> attempts;
  for (int grade = 0; grade <= kGradesOfAttempt; ++grade) {
    while (used() > target) {
      const size_t deleted = attempts.size();
      for (Query ids =
               database.Select(grade < kGradesOfAttempt ? kDeleteAttempt : kDeleteJob, grade);
           ids.Next();) {
        attempts.push_back(ids.row().Integer(0));
      }
      if (attempts.size() == deleted) break;
      for (const int64_t attempt : std::span(attempts).subspan(deleted)) {
        for (const char* sql : kDeleteItsRows) database.Run(sql, attempt);
      }
    }
  }
  database.Script("PRAGMA incremental_vacuum");
  return {used(), true, attempts};
}

}  // namespace gradwatch::daemon
