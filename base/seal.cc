#include "base/seal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace gradwatch {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kBlockBytes = 16 << 10;

absl::Status Failed(int error) {
  const bool missing = error == ENOENT || error == ENOTDIR;
  return {missing ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable,
          std::generic_category().message(error)};
}

class OpenFile {
 public:
  explicit OpenFile(const std::string& path)
      : fd_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (fd_ >= 0) posix_fadvise(fd_, 0, 0, POSIX_FADV_RANDOM);  // Or the kernel would read ahead.
  }
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (fd_ >= 0) close(fd_);
  }

  std::optional<std::string> Read(uint64_t offset, uint64_t count) const {
    std::string bytes(count, '\0');
    const ssize_t got = pread(fd_, bytes.data(), count, static_cast<off_t>(offset));
    return got == static_cast<ssize_t>(count) ? std::optional(bytes) : std::nullopt;
  }

 private:
  const int fd_;
};

uint32_t HashOfName(const std::string& name) { return static_cast<uint32_t>(StableHash(name)); }

// Evenly spaced blocks, from the first to the last. The last holds a zip archive's checksums.
std::optional<uint64_t> HashOfSamples(const OpenFile& file, uint64_t size, uint64_t quota) {
  const uint64_t blocks = size <= quota ? 1 : std::max<uint64_t>(quota / kBlockBytes, 2);
  const uint64_t length = std::min(size, quota) / blocks;
  uint64_t hash = 0;
  for (uint64_t block = 0; block < blocks; ++block) {
    const uint64_t offset =
        block + 1 == blocks ? size - length : (size - length) / (blocks - 1) * block;
    const std::optional<std::string> bytes = file.Read(offset, length);
    if (!bytes) return std::nullopt;
    hash = StableHash(absl::StrCat(hash, " ", StableHash(*bytes)));
  }
  return hash;
}

bool IsCutArchive(const std::string& path, uint64_t size) {
  constexpr uint64_t kEndBytes = 22;
  const OpenFile file(path);
  return file.Read(0, 4) == "PK\3\4" &&
         (size < kEndBytes || file.Read(size - kEndBytes, 4) != "PK\5\6");
}

}  // namespace

bool Seal::IsOfOneFile() const { return names == std::vector{HashOfName("")}; }

absl::StatusOr<Listing> Listing::Of(const std::string& path) {
  Listing listing;
  listing.path_ = path;
  struct stat about {};
  const auto add = [&](const std::string& file) {
    if (!S_ISREG(about.st_mode)) return;
    listing.files_.push_back({file.substr(path.size()), static_cast<uint64_t>(about.st_size),
                              about.st_ctim.tv_sec * 1'000'000'000 + about.st_ctim.tv_nsec});
  };
  if (stat(path.c_str(), &about) != 0) return Failed(errno);
  add(path);
  if (!S_ISDIR(about.st_mode)) return listing;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    if (stat(entry->path().c_str(), &about) == 0) add(entry->path());
    if (listing.files_.size() > kMaxSealedFiles) {
      return absl::ResourceExhaustedError(absl::StrCat("it has over ", kMaxSealedFiles, " files"));
    }
  }
  if (error) return Failed(error.value());
  std::ranges::sort(listing.files_, {}, &File::name);
  return listing;
}

absl::StatusOr<Seal> Listing::MakeSeal() const {
  Seal seal;
  const uint64_t total = std::max<uint64_t>(bytes(), 1);
  for (const auto& [name, size, changed] : files_) {
    // Half of the bytes are shared equally, and half by size.
    constexpr uint64_t kHalf = kMaxSealedBytes / 2;
    const uint64_t quota = kHalf / files_.size() + size / (total / kHalf + 1);
    const std::optional<uint64_t> samples = HashOfSamples(OpenFile(path_ + name), size, quota);
    if (!samples) return absl::UnavailableError("a file of it cannot be read");
    seal.hash = StableHash(absl::StrCat(seal.hash, " ", size, " ", *samples, " ", name));
    seal.names.push_back(HashOfName(name));
  }
  std::ranges::sort(seal.names);
  return seal;
}

Listing Listing::Within(const Seal& seal) const {
  Listing sealed = *this;
  std::erase_if(sealed.files_, [&](const File& file) {
    return !std::ranges::binary_search(seal.names, HashOfName(file.name));
  });
  return sealed;
}

bool Listing::LooksComplete(int64_t since) const {
  return !files_.empty() && std::ranges::none_of(files_, [&](const File& file) {
    if (!file.name.ends_with(".distcp")) return IsCutArchive(path_ + file.name, file.size);
    const std::string index = fs::path(file.name).replace_filename(".metadata");
    const auto found = std::ranges::lower_bound(files_, index, {}, &File::name);
    return found == files_.end() || found->name != index || found->changed <= since;
  });
}

int64_t Listing::changed() const {
  return files_.empty() ? 0 : std::ranges::max(files_, {}, &File::changed).changed;
}

uint64_t Listing::bytes() const {
  uint64_t total = 0;
  for (const File& file : files_) total += file.size;
  return total;
}

uint64_t FileSystemOf(const std::string& path) {
  struct statfs about {};
  for (fs::path at = path; statfs(at.c_str(), &about) != 0; at = at.parent_path()) {
    if (!at.has_relative_path()) return 0;
  }
  return StableHash(
      absl::StrCat(about.f_type, " ", about.f_fsid.__val[0], " ", about.f_fsid.__val[1]));
}

}  // namespace gradwatch
