#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file_lock.h"
#include "daemon/store/page_check.h"
#include "daemon/store/reader.h"
#include "daemon/store/record_file.h"
#include "daemon/store/retention.h"
#include "daemon/store/stores.h"

namespace gradwatch::daemon {

inline constexpr uint64_t kDefaultStoreBytes = uint64_t{2} << 30;

inline End EndOf(const Rank& rank) {
  return !rank.goodbye ? End::kNotYet : rank.goodbye->clean() ? End::kClean : End::kCutShort;
}

// The daemon's side of the store: the one writer of a data folder. Writes go between Begin and
// Commit, and a commit survives the death of the process. One thread at a time uses it.
class Store {
 public:
  // Fails if the folder is not ours to write, is in use, is on a network file system, or holds a
  // store that is not this release's. A store that is damaged, or on a full disk, is left alone,
  // and a small one in memory takes its place. Damage in a large store may be found only later.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& folder, uint64_t max_bytes);
  ~Store();

  Reader& reader() { return reader_; }
  std::optional<AttemptRow> FindAttempt(const std::string& job, const std::string& name);

  // The attempts that have not ended, or have an open incident, of any owner's job of that name.
  std::vector<AttemptRow> UnsettledAttempts(const std::string& job);
  bool HasLaterAttempt(const AttemptRow& attempt);
  std::optional<Start> StartOf(int64_t attempt);

  // Opens this store as it is now, the stores in its folder's subfolders, and `others`. With no
  // others, callers share one Stores for as long as any of them holds it.
  absl::StatusOr<std::shared_ptr<Stores>> OpenStores(const Inspect& inspect,
                                                     std::vector<Stores::Source> others = {});
  std::unique_ptr<StoreSource> OpenSource() const { return SourceOf(database_, path_); }

  // Stops all writing, and says so, if the check of a large store has found damage by now.
  void HeedCheck();

  void Begin();

  // Gives a new attempt its id.
  void Put(AttemptRow& attempt);
  void Put(int64_t attempt, const Rank& rank);
  void PutUnseen(const AttemptRow& attempt);
  void PutCatalog(int64_t attempt, const Rank& rank);
  void Put(int64_t attempt, const StepRow& step);
  void Put(int64_t attempt, const Incident& incident);
  void PutRecord(int64_t attempt, uint64_t sequence, uint32_t rank, std::string_view record);
  void Put(int64_t attempt, uint64_t sequence, uint32_t rank, const StepHash& hash);
  // Its scalars and its notes, which outlast the record.
  void PutUserValues(int64_t attempt, uint32_t rank, const StepRecord& record);
  void Put(int64_t attempt, const Start& start);
  void Put(int64_t attempt, const Checkpoint& checkpoint);
  // With the snapshots of its step, unless `keeps_step`.
  void Delete(int64_t attempt, const Checkpoint& checkpoint, bool keeps_step);

  // The weights after the step `at`.
  struct Reading {
    Point at;
    bool at_save;
    uint64_t digest;
    Snapshot snapshot;
  };
  void Put(int64_t attempt, const Reading& reading);

  // Deletes the records from `from` on that have left the ring, and that neither an incident nor
  // the thinned history keeps. Returns where to go on from.
  uint64_t Thin(AttemptRow& attempt, uint64_t from, uint64_t bytes_per_step);

  // False if nothing since Begin was stored. The log says why, once.
  bool Commit();

  // Whether commits reach the disk.
  bool healthy() const { return !failed_at_ && !in_memory_; }
  uint64_t bytes() const { return bytes_; }
  uint64_t max_bytes() const { return max_bytes_; }
  const std::string& path() const { return path_; }
  std::string folder() const;

 private:
  Store(std::optional<FileLock> lock, std::string path, std::shared_ptr<Database> database,
        uint64_t max_bytes, bool in_memory);

  template <class... Values>
  std::vector<AttemptRow> SelectAttempts(const char* sql, const Values&... values);

  void ShowHealth() const;

  const std::optional<FileLock> lock_;
  const std::string path_;
  const std::shared_ptr<Database> database_;
  RecordFile record_file_;
  std::optional<PageCheck> check_;  // While it runs.
  Reader reader_;
  std::weak_ptr<Stores> stores_;
  const uint64_t max_bytes_;
  const bool in_memory_;
  const bool files_records_;
  std::optional<Seconds> failed_at_;  // Empty once records are being saved again.
  bool has_records_ = false;          // In this transaction.
  uint64_t bytes_ = 0;
  uint64_t unmeasured_bytes_ = 0;
  Seconds measured_at_ = 0;
  bool said_too_small_ = false;
};

}  // namespace gradwatch::daemon
