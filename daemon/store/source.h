// All reading of a store is a few fixed questions, so it works alike on a file and over HTTP.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/store/sqlite.h"

namespace gradwatch::daemon {

// Daemons serve these to commands of any release, so columns are only ever added at the end.
struct Question {
  std::string_view name;
  const char* sql;  // ?1 to ?3 are StoreSource::Arguments, and ?4 is kStepsInAnswer.
  // The question's table, if older stores lack it. In such a store the answer has no rows.
  const char* later = nullptr;
};

inline constexpr size_t kStepsInAnswer = 16384;

// Without the hash of the key, which would let a reader write. Each row goes on with the Writer.
inline constexpr Question kAskAttempts = {
    "attempts",
    "SELECT id, job, name, 0, node, world_size, local_ranks, started, updated, next_sequence, "
    "steps, overflow_steps, ended, last_applied, stride FROM attempts ORDER BY id"};
// With a limit, it leaves out the catalogs.
inline constexpr Question kAskRanks = {
    "ranks",
    "SELECT rank, host, device, next_sequence, dropped, said_goodbye, iif(?3, NULL, data) "
    "FROM ranks LEFT JOIN tensor_tables USING (attempt, rank) WHERE attempt = ?1 ORDER BY rank"};
inline constexpr size_t kCatalogColumn = 6;
inline constexpr Question kAskIncidents = {
    "incidents", "SELECT data FROM incidents WHERE attempt = ?1 ORDER BY rowid"};
inline constexpr Question kAskSteps = {
    "steps",
    "SELECT sequence, step, time, loss, grad_norm, loss_scale, learning_rate, flags, "
    "previous_applied FROM steps WHERE attempt = ?1 AND sequence >= ?2 ORDER BY sequence "
    "LIMIT min(max(?3, 0), ?4)"};
// The answers to these two go on with what the record file has.
inline constexpr Question kAskSequences = {
    "sequences", "SELECT DISTINCT sequence FROM records WHERE attempt = ?1 AND sequence >= ?2"};
inline constexpr Question kAskRecords = {
    "records", "SELECT rank, data FROM records WHERE attempt = ?1 AND sequence = ?2"};

inline constexpr Question kAskCheckpoints = {
    "checkpoints", "SELECT path, step FROM checkpoints WHERE attempt = ?1 ORDER BY rowid",
    "checkpoints"};
// The answer goes on with the attempt's unheard file, or with a null if that is there and empty.
inline constexpr Question kAskSaves = {
    "saves", "SELECT data FROM saves WHERE attempt = ?1 ORDER BY rowid", "saves"};
// Of one attempt, or with 0 of all.
inline constexpr Question kAskStarts = {
    "starts", "SELECT * FROM starts WHERE attempt BETWEEN ?1 AND iif(?1, ?1, 1 << 62)", "starts"};
// ?1 is a digest.
inline constexpr Question kAskDigests = {
    "digests", "SELECT attempt, sequence, step FROM snapshots WHERE digest = ?1", "snapshots"};
inline constexpr Question kAskSnapshots = {
    "snapshots",
    "SELECT at_save, ranks, state_read, rates, tensors FROM snapshots WHERE attempt = ?1 AND "
    "sequence = ?2",
    "snapshots"};
inline constexpr Question kAskPoints = {
    "points",
    "SELECT DISTINCT sequence, step FROM snapshots WHERE attempt = ?1 AND sequence >= 0 AND "
    "digest != 0 ORDER BY sequence DESC LIMIT ?3",
    "snapshots"};
// Each point that has a digest, newest first.
inline constexpr Question kAskAllDigests = {
    "all-digests",
    "SELECT DISTINCT digest, sequence, step FROM snapshots WHERE attempt = ?1 AND digest != 0 "
    "ORDER BY sequence DESC LIMIT ?3",
    "snapshots"};
inline constexpr Question kAskOwners = {"owners", "SELECT attempt, owner FROM owners", "owners"};
inline constexpr Question kAskUnseen = {"unseen", "SELECT attempt, signal FROM unseen", "unseen"};
inline constexpr uint64_t kHashedStepsInAnswer = 256;
inline constexpr Question kAskHashes = {"hashes",
                                        "SELECT sequence, rank, data FROM hashes WHERE attempt = "
                                        "?1 AND sequence >= ?2 AND sequence < ?2 + 256",
                                        "hashes"};

// Whole steps from ?2 on, up to the one that has the 2,048th row.
#define GW_RANK_ROWS(table)                                                                        \
  Question {                                                                                       \
    table,                                                                                         \
        "SELECT sequence, rank, data FROM " table                                                  \
        " WHERE attempt = ?1 AND sequence BETWEEN ?2 AND coalesce((SELECT sequence FROM " table    \
        " WHERE attempt = ?1 AND sequence >= ?2 ORDER BY sequence LIMIT 1 OFFSET 2047), 1 << 62) " \
        "ORDER BY sequence",                                                                       \
        table                                                                                      \
  }
inline constexpr Question kAskScalars = GW_RANK_ROWS("scalars");
inline constexpr Question kAskNotes = GW_RANK_ROWS("notes");
#undef GW_RANK_ROWS

inline constexpr const Question* kQuestions[] = {
    &kAskAttempts,    &kAskRanks,      &kAskIncidents, &kAskSteps,  &kAskSequences, &kAskRecords,
    &kAskCheckpoints, &kAskHashes,     &kAskSaves,     &kAskStarts, &kAskDigests,   &kAskSnapshots,
    &kAskPoints,      &kAskAllDigests, &kAskOwners,    &kAskUnseen, &kAskScalars,   &kAskNotes};

// Each answer is of one moment. No transaction stays open between two, since that would keep the
// daemon's write-ahead log growing for as long as a reader is stuck.
class StoreSource {
 public:
  struct Arguments {
    int64_t attempt = 0;
    uint64_t sequence = 0;
    uint64_t limit = 0;
  };
  using Visit = std::function<void(const Row&)>;

  virtual ~StoreSource() = default;
  virtual absl::Status Ask(const Question& question, const Arguments& arguments,
                           const Visit& visit) = 0;
};

// `path` is the database's.
std::unique_ptr<StoreSource> SourceOf(std::shared_ptr<Database> database, const std::string& path);

// Opens a store's file for reading only.
absl::StatusOr<std::unique_ptr<StoreSource>> OpenFileSource(const std::string& path);

}  // namespace gradwatch::daemon
