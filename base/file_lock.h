#pragma once

#include <sys/types.h>

#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace gradwatch {

// An exclusive lock on a file, which the kernel releases however the process ends.
class FileLock {
 public:
  // AlreadyExists if another process holds it, and ResourceExhausted on a full disk.
  static absl::StatusOr<FileLock> Take(const std::string& path);

  FileLock(FileLock&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

  // Flags that other processes can see for as long as this one lives. They need no room on the
  // disk.
  void SetFlag(int flag, bool on) const;
  static bool HasFlag(const std::string& path, int flag);

 private:
  explicit FileLock(int fd) : fd_(fd) {}

  int fd_;
};

// Makes a folder and its parents. The folder itself, if new, gets `mode`.
absl::Status MakeFolder(const std::string& path, mode_t mode = 0700);

// Creates the file if it is missing. Only its owner can then read it.
void MakePrivateFile(const std::string& path);

bool IsDiskFull(int error_number);

}  // namespace gradwatch
