#include "daemon/store/record_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <optional>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/file_lock.h"
#include "daemon/store/schema.h"
#include "proto/records.h"

namespace gradwatch::daemon {
namespace {

static_assert(std::endian::native == std::endian::little, "extents are stored as they are");

// Offsets in the file. `end` is not included.
struct Extent {
  uint64_t start = 0;
  uint64_t end = 0;
};

std::vector<Extent> ExtentsIn(std::string_view bytes) {
  std::vector<Extent> extents(bytes.size() / sizeof(Extent));
  if (!extents.empty()) std::memcpy(extents.data(), bytes.data(), extents.size() * sizeof(Extent));
  return extents;
}

absl::Status WriteError() {
  return absl::ResourceExhaustedError(IsDiskFull(errno) ? "the disk is full"
                                                        : std::generic_category().message(errno));
}

bool WriteAt(int fd, std::string_view bytes, uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0) return false;
    bytes.remove_prefix(written);
    offset += written;
  }
  return true;
}

// Stops short where the file does.
std::string ReadExtents(int fd, const std::vector<Extent>& extents, uint64_t size) {
  std::string bytes(std::min<uint64_t>(size, kMaxMessageBytes), '\0');
  size_t done = 0;
  for (const auto [start, end] : extents) {
    const size_t wanted = std::min<uint64_t>(end - start, bytes.size() - done);
    const ssize_t got = pread(fd, bytes.data() + done, wanted, static_cast<off_t>(start));
    if (got != static_cast<ssize_t>(wanted)) break;
    done += wanted;
  }
  bytes.resize(done);
  return bytes;
}

std::optional<Extent> FirstHoleAfter(Database& database, uint64_t offset) {
  Query hole = database.Select("SELECT start, end FROM holes WHERE end > ? ORDER BY end", offset);
  if (!hole.Next()) return std::nullopt;
  return Extent{static_cast<uint64_t>(hole.row().Integer(0)),
                static_cast<uint64_t>(hole.row().Integer(1))};
}

}  // namespace

int64_t Checksum(std::string_view bytes) {
  uint64_t sum = bytes.size();
  const auto add = [&](const char* from, size_t size) {
    uint64_t word = 0;
    std::memcpy(&word, from, size);
    sum = std::rotl((sum ^ word) * 0x9E3779B97F4A7C15, 29);
  };
  for (; bytes.size() > sizeof(sum); bytes.remove_prefix(sizeof(sum)))
    add(bytes.data(), sizeof(sum));
  add(bytes.data(), bytes.size());
  return static_cast<int64_t>(sum);
}

RecordFile::~RecordFile() {
  if (fd_ < 0) return;
  fdatasync(fd_);
  close(fd_);
}

bool RecordFile::Open() {
  if (fd_ < 0) fd_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  return fd_ >= 0;
}

void RecordFile::Put(int64_t attempt, uint64_t sequence, uint32_t rank, std::string_view record) {
  std::string extents;
  for (std::string_view rest = record; !rest.empty();) {
    const std::optional<Extent> hole = FirstHoleAfter(database_, 0);
    if (!hole || hole->start >= hole->end) {
      return database_.Fail(absl::DataLossError("its list of free blocks is damaged"));
    }
    const uint64_t wanted = (rest.size() + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    const Extent taken = {hole->start, std::min(hole->end, hole->start + wanted)};
    const int64_t changed =
        taken.end == hole->end
            ? database_.Run("DELETE FROM holes WHERE end = ?", hole->end)
            : database_.Run("UPDATE holes SET start = ? WHERE end = ?", taken.end, hole->end);
    if (changed == 0) return;
    const std::string_view part = rest.substr(0, taken.end - taken.start);
    if (!Open() || !WriteAt(fd_, part, taken.start)) return database_.Fail(WriteError());
    rest.remove_prefix(part.size());
    extents.append(reinterpret_cast<const char*>(&taken), sizeof(taken));
  }
  if (database_.Run("INSERT OR IGNORE INTO filed_records VALUES (?, ?, ?, ?, ?, ?)", attempt,
                    sequence, rank, record.size(), Checksum(record), Blob{extents}) == 0) {
    Free(extents);
  }
}

uint64_t RecordFile::Free(std::string_view extents) {
  uint64_t freed = 0;
  for (auto [start, end] : ExtentsIn(extents)) {
    freed += end - start;
    if (const std::optional<Extent> before = FirstHoleAfter(database_, start - 1);
        before && before->end == start) {
      database_.Run("DELETE FROM holes WHERE end = ?", before->end);
      start = before->start;
    }
    if (const std::optional<Extent> after = FirstHoleAfter(database_, end);
        after && after->start == end) {
      end = after->end;
    }
    database_.Run("INSERT OR REPLACE INTO holes VALUES (?, ?)", end, start);
  }
  return freed;
}

uint64_t RecordFile::UsedBytes() {
  return kEndOfRecordFile - database_.Scalar("SELECT sum(end - start) FROM holes");
}

void RecordFile::Shrink(uint64_t slack_bytes) {
  constexpr uint64_t kStatBlockBytes = 512;
  struct stat file {};
  if (database_.damaged() || stat(path_.c_str(), &file) != 0 ||
      file.st_blocks * kStatBlockBytes <= UsedBytes() + slack_bytes || !Open()) {
    return;
  }
  // If either call fails, the blocks are only kept for later records.
  for (Query hole = database_.Select("SELECT start, end FROM holes"); hole.Next();) {
    const int64_t start = hole.row().Integer(0);
    const int64_t end = hole.row().Integer(1);
    [[maybe_unused]] const int failed =
        end == kEndOfRecordFile
            ? ftruncate(fd_, start)
            : fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, end - start);
  }
}

absl::Status ReadFiledRecords(Database& database, const std::string& path, int64_t attempt,
                              uint64_t sequence,
                              const std::function<void(int64_t rank, std::string_view)>& visit) {
  int fd = -1;
  const absl::Cleanup close_file = [&] {
    if (fd >= 0) close(fd);
  };
  std::vector<int64_t> changed;
  for (Query query = database.Select("SELECT rank, size, checksum, extents FROM filed_records "
                                     "WHERE attempt = ? AND sequence = ?",
                                     attempt, sequence);
       query.Next();) {
    if (fd < 0) fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
      return absl::DataLossError(absl::StrCat("its tensors are in ", kRecordFile, " beside it: ",
                                              std::generic_category().message(errno)));
    }
    const Row& row = query.row();
    const std::string record = ReadExtents(fd, ExtentsIn(row.Bytes(3)), row.Integer(1));
    if (Checksum(record) == row.Integer(2)) {
      visit(row.Integer(0), record);
    } else {
      changed.push_back(row.Integer(0));
    }
  }
  // A running daemon may have deleted a record, and used its blocks again, while it was being read.
  const auto is_listed = [&](int64_t rank) {
    return database.Scalar(
               "SELECT count(*) FROM filed_records WHERE attempt = ? AND sequence = ? AND rank = ?",
               attempt, sequence, rank) > 0;
  };
  if (std::ranges::none_of(changed, is_listed)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(
      "some tensors in ", kRecordFile,
      " are damaged, as after a power failure, or in a copy made while the daemon ran"));
}

}  // namespace gradwatch::daemon
