#include "daemon/store/retention.h"

#include <algorithm>

namespace gradwatch::daemon {
namespace {

constexpr uint64_t kStepsAfterIncident = 10;
constexpr uint64_t kMaxHistorySteps = 1000;
constexpr uint64_t kHistoriesPerStore = 8;

// Each stride divides the next, and 100, at which parameters are read, is among them.
uint64_t NextStride(uint64_t stride) { return stride < 25 ? stride * 5 : stride * 2; }

#define GW_IN_FLIGHT                                                                          \
  "EXISTS (SELECT 1 FROM flights f WHERE f.attempt = r.attempt AND f.last >= r.sequence AND " \
  "f.first <= r.sequence)"

#define GW_DELETE_RECORDS(condition)                                                         \
  "DELETE FROM records WHERE rowid IN (SELECT r.rowid FROM attempts a CROSS JOIN records r " \
  "ON r.attempt = a.id WHERE " condition " ORDER BY a.id, r.sequence LIMIT 8)"

#define GW_DELETE_STEPS(condition)                                                                \
  "DELETE FROM steps WHERE (attempt, sequence) IN (SELECT s.attempt, s.sequence FROM attempts a " \
  "CROSS JOIN steps s ON s.attempt = a.id WHERE " condition                                       \
  " ORDER BY a.id, s.sequence LIMIT 500)"

// From the least valuable on, and oldest first within each. Records that await their step's
// closing are never deleted.
constexpr const char* kEvictions[] = {
    GW_DELETE_RECORDS("r.sequence < a.next_sequence - 128 AND NOT " GW_IN_FLIGHT),
    GW_DELETE_RECORDS("a.ended AND NOT " GW_IN_FLIGHT),
    GW_DELETE_STEPS("s.sequence < a.next_sequence - 10000"),
    GW_DELETE_RECORDS("r.sequence < a.next_sequence AND NOT " GW_IN_FLIGHT),
    GW_DELETE_RECORDS("r.sequence < a.next_sequence"),
    GW_DELETE_STEPS("true"),
    "DELETE FROM tensor_tables WHERE rowid IN (SELECT t.rowid FROM tensor_tables t JOIN attempts a "
    "ON t.attempt = a.id WHERE a.ended OR a.updated < unixepoch() - 86400 LIMIT 8)",
    "DELETE FROM attempts WHERE id IN (SELECT id FROM attempts WHERE (ended OR updated < "
    "unixepoch() - 86400) AND id NOT IN (SELECT attempt FROM incidents) ORDER BY id LIMIT 50)",
    "DELETE FROM ranks WHERE attempt NOT IN (SELECT id FROM attempts)",
    "DELETE FROM flights WHERE attempt NOT IN (SELECT id FROM attempts)",
    "DELETE FROM incidents WHERE rowid IN (SELECT rowid FROM incidents ORDER BY rowid LIMIT 10)",
};
static_assert(kRingSteps == 128);

uint64_t UsedBytes(Database& database) {
  return database.Scalar(
      "SELECT (page_count - freelist_count) * page_size "
      "FROM pragma_page_count, pragma_freelist_count, pragma_page_size");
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

uint64_t ThinRecords(Database& database, AttemptRow& attempt, uint64_t from,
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
    database.Run(
        "DELETE FROM records AS r WHERE attempt = ? AND sequence >= ? AND sequence < ? AND "
        "sequence % ? != 0 AND NOT " GW_IN_FLIGHT,
        attempt.id, from, end, attempt.stride);
  }
  return end;
}

uint64_t EvictDownTo(Database& database, uint64_t max_bytes) {
  uint64_t used = UsedBytes(database);
  if (used <= max_bytes) return used;
  // Some way below the cap, so that this is rare.
  const uint64_t target = max_bytes - std::min(max_bytes / 16, uint64_t{16} << 20);
  for (const char* eviction : kEvictions) {
    while (used > target && database.Run(eviction) > 0) used = UsedBytes(database);
  }
  return used;
}

}  // namespace gradwatch::daemon
