#include "base/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

namespace gradwatch {
namespace {

absl::Status StatusOf(int error_number) {
  return {IsDiskFull(error_number) ? absl::StatusCode::kResourceExhausted
                                   : absl::StatusCode::kPermissionDenied,
          std::generic_category().message(error_number)};
}

struct flock ByteAt(int offset, int16_t type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
}

}  // namespace

bool IsDiskFull(int error_number) { return error_number == ENOSPC || error_number == EDQUOT; }

absl::StatusOr<FileLock> FileLock::Take(const std::string& path) {
  FileLock lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (lock.fd_ >= 0 && flock(lock.fd_, LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno == EWOULDBLOCK) return absl::AlreadyExistsError("another gradwatch daemon is using it");
  return StatusOf(errno);
}

FileLock::~FileLock() {
  if (fd_ >= 0) close(fd_);
}

void FileLock::SetFlag(int flag, bool on) const {
  struct flock range = ByteAt(flag, on ? F_WRLCK : F_UNLCK);
  fcntl(fd_, F_OFD_SETLK, &range);
}

bool FileLock::HasFlag(const std::string& path, int flag) {
  const FileLock file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct flock range = ByteAt(flag, F_RDLCK);
  return fcntl(file.fd_, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

void MakePrivateFile(const std::string& path) {
  // An existing file is not opened, since closing any descriptor drops the process's locks on it.
  if (const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600); fd >= 0) {
    close(fd);
  }
  chmod(path.c_str(), 0600);
}

absl::Status MakeFolder(const std::string& path, mode_t mode) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::create_directories(path, error))
    fs::permissions(path, static_cast<fs::perms>(mode), error);
  return error ? StatusOf(error.value()) : absl::OkStatus();
}

}  // namespace gradwatch
