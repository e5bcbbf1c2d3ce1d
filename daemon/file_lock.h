#pragma once

#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace gradwatch::daemon {

// An exclusive lock on a file, which the kernel releases however the process ends.
class FileLock {
 public:
  // AlreadyExists if another process holds it.
  static absl::StatusOr<FileLock> Take(const std::string& path);

  FileLock(FileLock&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

 private:
  explicit FileLock(int fd) : fd_(fd) {}

  int fd_;
};

// Makes a folder and its parents. The folder itself, if new, is private to the user.
absl::Status MakeFolder(const std::string& path);

}  // namespace gradwatch::daemon
