#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/utf16.h"

namespace gradwatch::daemon {

// The lines to tell a format by.
std::vector<std::string_view> FirstLines(std::string_view head);

// A text file read as a stream, in bounded memory: UTF-8 or UTF-16, with or without a byte-order
// mark, and with any line ends.
class Source {
 public:
  static constexpr size_t kMaxLineBytes = 1 << 20;
  static constexpr uint64_t kMaxBytes = uint64_t{16} << 30;

  explicit Source(std::FILE* file);

  // The start of the file, to tell its format by. Only before the first line is taken.
  std::string_view head() const { return std::string_view(buffer_).substr(0, kMaxLineBytes); }

  // Lasts until the next call. Empty at the end, and after an error.
  std::optional<std::string_view> NextLine();

  // Like NextLine, for the next stretch of bytes, whatever their lines.
  std::optional<std::string_view> NextBlock();

  uint64_t line_number() const { return line_number_; }

  // Whether the last line had no end, and so may have been cut off.
  bool unterminated() const { return unterminated_; }

  const absl::Status& status() const { return status_; }

 private:
  bool Fill();
  void DecodeFrom(size_t start);

  std::FILE* const file_;
  std::string buffer_;
  size_t position_ = 0;
  uint64_t bytes_ = 0;
  std::unique_ptr<Utf16Decoder> utf16_;  // Null for UTF-8.
  uint64_t line_number_ = 0;
  bool after_return_ = false;
  bool unterminated_ = false;
  absl::Status status_;
};

}  // namespace gradwatch::daemon
