#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "daemon/file_lock.h"
#include "daemon/store/reader.h"
#include "daemon/store/retention.h"

namespace gradwatch::daemon {

inline constexpr uint64_t kDefaultStoreBytes = uint64_t{2} << 30;

// The daemon's side of the store: the one writer of a data folder. Writes go between Begin and
// Commit, and a commit survives the death of the process. One thread at a time uses it.
class Store {
 public:
  // Fails if the folder cannot be written, is in use, or holds a store that is not this release's
  // to write. A damaged store is left alone, and a small one in memory takes its place.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& folder, uint64_t max_bytes);
  ~Store();

  Reader& reader() { return reader_; }

  void Begin();

  // Gives a new attempt its id.
  void Put(AttemptRow& attempt);
  void Put(int64_t attempt, const Rank& rank);
  void PutTable(int64_t attempt, const Rank& rank);
  void Put(int64_t attempt, const StepRow& step);
  void Put(int64_t attempt, const Incident& incident);
  void PutRecord(int64_t attempt, uint64_t sequence, uint32_t rank, std::string_view record);

  // Deletes the records from `from` on that have left the ring, and that neither an incident nor
  // the thinned history keeps. Returns where to go on from.
  uint64_t Thin(AttemptRow& attempt, uint64_t from, uint64_t bytes_per_step);

  // False if nothing since Begin was stored. The log says why, once.
  bool Commit();

  // Whether commits reach the disk.
  bool healthy() const { return !failing_ && !in_memory_; }
  uint64_t bytes() const { return bytes_; }

 private:
  Store(FileLock lock, std::string path, std::shared_ptr<Database> database, uint64_t max_bytes,
        bool in_memory);

  FileLock lock_;
  const std::string path_;
  const std::shared_ptr<Database> database_;
  Reader reader_;
  const uint64_t max_bytes_;
  const bool in_memory_;
  bool failing_ = false;
  bool damaged_ = false;
  uint64_t bytes_ = 0;
};

}  // namespace gradwatch::daemon
