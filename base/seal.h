// Tells whether a file or a folder still holds what was saved there. A seal is the files' names and
// sizes, and a hash of sampled blocks. It has no times, since those do not survive a copy.
//
// All of this touches a file system that may hang, so it never runs on a thread that others need.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwatch {

inline constexpr size_t kMaxSealedFiles = 1 << 15;
inline constexpr uint64_t kMaxSealedBytes = uint64_t{16} << 20;  // What one seal reads.

// It is stored, so the way in which it is computed must never change.
struct Seal {
  uint64_t hash = 0;
  std::vector<uint32_t> names;  // The files' hashed names, rising. Later additions do not count.

  bool IsOfOneFile() const;
  bool operator==(const Seal&) const = default;
};

// The regular files at a path, at one moment.
class Listing {
 public:
  // NotFound if nothing is there, and ResourceExhausted beyond kMaxSealedFiles.
  static absl::StatusOr<Listing> Of(const std::string& path);

  // Fails if a file cannot be read.
  absl::StatusOr<Seal> MakeSeal() const;

  // Without the files that have been added since `seal` was made.
  Listing Within(const Seal& seal) const;

  // False if the files show that a save is under way or was cut short: there are none, an archive
  // of `torch.save` lacks its end, or the shards of torch.distributed.checkpoint have no index that
  // was written after `since`.
  bool LooksComplete(int64_t since = 0) const;

  // When a file last changed, in nanoseconds since 1970 by the file system's clock.
  int64_t changed() const;
  uint64_t bytes() const;

  bool operator==(const Listing&) const = default;

 private:
  struct File {
    std::string name;  // From the path on. Empty if the path is the file.
    uint64_t size = 0;
    int64_t changed = 0;

    bool operator==(const File&) const = default;
  };

  std::string path_;
  std::vector<File> files_;  // By name.
};

// Tells file systems apart: that of `path` or, if it is missing, of the nearest folder above it.
uint64_t FileSystemOf(const std::string& path);

}  // namespace gradwatch
