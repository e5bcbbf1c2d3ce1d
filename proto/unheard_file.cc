#include "proto/unheard_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "proto/codec.h"

namespace gradwatch {
namespace {

constexpr char kUnheardPrefix[] = "gradwatch.unheard-";

}  // namespace

std::string UnheardFile(const std::string& data_folder, int64_t attempt) {
  return absl::StrCat(data_folder, "/", kUnheardPrefix, attempt);
}

void AppendUnheard(const std::string& path, uint32_t rank,
                   std::span<const Checkpoint> checkpoints) {
  if (checkpoints.empty() ||
      !std::filesystem::path(path).filename().string().starts_with(kUnheardPrefix)) {
    return;
  }
  const int fd = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (fd < 0) return;
  for (Checkpoint each : checkpoints) {
    const int64_t size = lseek(fd, 0, SEEK_END);
    if (size >= kMaxUnheardBytes) break;
    if (size + std::ssize(each.reading) > kMaxUnheardBytes / 4 * 3) each.reading.clear();
    each.rank = rank;
    std::string frame = EncodeCheckpoint(each);
    const auto length = static_cast<uint32_t>(frame.size());
    frame.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    [[maybe_unused]] const ssize_t written = write(fd, frame.data(), frame.size());
  }
  close(fd);
}

std::vector<std::string> ReadUnheard(const std::string& path) {
  std::vector<std::string> all;
  std::ifstream file(path, std::ios::binary);
  for (uint32_t length = 0;
       file.read(reinterpret_cast<char*>(&length), sizeof(length)) && length < kMaxUnheardBytes;) {
    std::string bytes(length, '\0');
    if (file.read(bytes.data(), length)) all.push_back(std::move(bytes));
  }
  return all;
}

}  // namespace gradwatch
