// Large records live in a file of their own, where each byte is written once. In the database they
// would be written twice: to its log, and then to its pages.
//
// The database says which blocks a record has, and which are free, so one commit covers both. A
// record is written before that commit, and only into blocks that an earlier commit has freed.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "daemon/store/sqlite.h"

namespace gradwatch::daemon {

// The checksum is stored, here and in the archive, and must never change. It takes a word at a
// time, since every record passes through it.
int64_t Checksum(std::string_view bytes);

// The writer's side. Its errors become the Database's, and so undo the transaction.
class RecordFile {
 public:
  // A page of the kernel's cache. Smaller records stay in the database.
  static constexpr uint64_t kBlockBytes = 4096;

  // The file is made when the first record comes. `database` must outlive it.
  RecordFile(Database& database, std::string path) : database_(database), path_(std::move(path)) {}
  RecordFile(const RecordFile&) = delete;
  ~RecordFile();

  void Put(int64_t attempt, uint64_t sequence, uint32_t rank, std::string_view record);

  // Runs a DELETE on `filed_records` that returns `extents`, and frees those blocks. No Put may
  // follow in the same transaction. Returns the bytes freed.
  template <class... Values>
  uint64_t Delete(const char* sql, const Values&... values) {
    std::string extents;
    for (Query query = database_.Select(sql, values...); query.Next();) {
      extents += query.row().Bytes(0);
    }
    return Free(extents);
  }

  // In the blocks that records hold.
  uint64_t UsedBytes();

  // Between transactions: gives free blocks back to the file system, if they exceed `slack_bytes`.
  void Shrink(uint64_t slack_bytes);

 private:
  bool Open();
  uint64_t Free(std::string_view extents);

  Database& database_;
  const std::string path_;
  int fd_ = -1;
};

// Visits each rank's record of one step. DataLoss if one is not as it was written.
absl::Status ReadFiledRecords(Database& database, const std::string& path, int64_t attempt,
                              uint64_t sequence,
                              const std::function<void(int64_t rank, std::string_view)>& visit);

}  // namespace gradwatch::daemon
