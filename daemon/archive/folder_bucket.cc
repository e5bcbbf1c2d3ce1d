#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "daemon/archive/bucket.h"

namespace gradwatch::daemon {
namespace {

namespace fs = std::filesystem;

std::error_code LastError() { return {errno, std::generic_category()}; }

absl::Status StatusOf(const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return error == std::errc::no_such_file_or_directory
             ? absl::NotFoundError(error.message())
             : absl::FailedPreconditionError(error.message());
}

std::error_code WriteNewFile(const fs::path& path, std::string_view bytes) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return LastError();
  ssize_t written = 0;
  while (!bytes.empty() && (written = write(file, bytes.data(), bytes.size())) > 0) {
    bytes.remove_prefix(written);
  }
  const std::error_code error =
      written < 0 || fdatasync(file) != 0 ? LastError() : std::error_code();
  return close(file) != 0 && !error ? LastError() : error;
}

// Modes follow the umask, so the folder's own permissions decide who reads it.
class InFolder final : public Bucket {
 public:
  explicit InFolder(fs::path root) : root_(std::move(root)) {}

  std::string name() const override { return root_; }

  absl::Status Put(const std::string& key, std::string_view bytes) override {
    if (IsUnmounted()) return Unmounted();
    const fs::path path = root_ / key;
    std::error_code error;
    fs::create_directories(path.parent_path(), error);
    // No name of the archive's begins with a dot.
    const fs::path draft = path.parent_path() / absl::StrCat(".", random_(), random_());
    if (!error) error = WriteNewFile(draft, bytes);
    if (!error) fs::rename(draft, path, error);
    if (error) unlink(draft.c_str());
    return StatusOf(error);
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    std::error_code error;
    if (!fs::is_regular_file(root_ / key, error)) {
      return error ? StatusOf(error) : absl::DataLossError("it is not a file");
    }
    std::ifstream file(root_ / key, std::ios::binary | std::ios::ate);
    if (!file) return StatusOf(LastError());
    const std::streamsize size = file.tellg();
    if (static_cast<size_t>(size) > kMaxObjectBytes) return absl::DataLossError("it is too large");
    std::string bytes(size, '\0');
    if (!file.seekg(0).read(bytes.data(), size)) return StatusOf(LastError());
    return bytes;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder, size_t most) override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(root_ / folder, error);
         entry != fs::directory_iterator() && names.size() < kMaxListed; entry.increment(error)) {
      std::string name = entry->path().filename();
      if (!name.starts_with('.')) names.push_back(std::move(name));
    }
    if (error == std::errc::no_such_file_or_directory && IsUnmounted()) return Unmounted();
    if (error && error != std::errc::no_such_file_or_directory &&
        (error != std::errc::not_a_directory || folder.empty())) {
      return StatusOf(error);
    }
    std::ranges::sort(names);
    names.resize(std::min(names.size(), most));
    return names;
  }

  absl::Status Delete(const std::string& key) override {
    std::error_code error;
    fs::remove(root_ / key, error);
    return StatusOf(error);
  }

 private:
  // An archive that is only new must be told from one on a file system that is not there.
  bool IsUnmounted() const {
    std::error_code ignored;
    return !fs::is_directory(root_.parent_path(), ignored);
  }
  absl::Status Unmounted() const {
    return absl::UnavailableError("there is no folder " + root_.parent_path().string());
  }

  const fs::path root_;
  std::random_device random_;
};

}  // namespace

std::unique_ptr<Bucket> FolderBucket(const std::string& folder) {
  std::error_code ignored;
  return std::make_unique<InFolder>(
      (fs::absolute(folder, ignored) / "").lexically_normal().parent_path());
}

absl::StatusOr<std::unique_ptr<Bucket>> Bucket::At(const std::string& place) {
  constexpr std::string_view kS3 = "s3://";
  if (place.starts_with(kS3)) return S3Bucket(place.substr(kS3.size()));
  if (place.find("://") == std::string::npos) return FolderBucket(place);
  return absl::InvalidArgumentError("the archive must be a folder, or s3://BUCKET/PREFIX");
}

}  // namespace gradwatch::daemon
