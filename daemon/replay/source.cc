#include "daemon/replay/source.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/replay/event_records.h"

namespace gradwatch::daemon {

std::vector<std::string_view> FirstLines(std::string_view head) {
  constexpr size_t kSampleLines = 2000;
  std::vector<std::string_view> lines;
  while (!head.empty() && lines.size() < kSampleLines) {
    const size_t end = std::min(head.find_first_of("\r\n"), head.size());
    lines.push_back(head.substr(0, end));
    head.remove_prefix(std::min(head.size(), end + (head.substr(end).starts_with("\r\n") ? 2 : 1)));
  }
  return lines;
}

Source::Source(std::FILE* file) : file_(file) {
  Fill();
  const auto starts = [&](std::string_view magic) { return buffer_.starts_with(magic); };
  if (RecordLength(buffer_)) return;  // TensorBoard's events, the one format that is not text.
  if (starts("\xFF\xFE") || starts("\xFE\xFF")) {
    utf16_ = std::make_unique<Utf16Decoder>();
    DecodeFrom(0);
  } else if (starts("\xEF\xBB\xBF")) {
    buffer_.erase(0, 3);
  } else if (starts("\x1F\x8B")) {
    status_ = absl::InvalidArgumentError("it is compressed; unpack it first");
  } else if (starts("PK\x03\x04") || starts("\xD0\xCF\x11\xE0")) {
    status_ = absl::InvalidArgumentError("it is a spreadsheet or an archive; save it as CSV");
  } else if (head().substr(0, 256).find('\0') != std::string_view::npos) {
    status_ =
        absl::InvalidArgumentError("it is not text in UTF-8, or in UTF-16 with a byte-order mark");
  }
}

void Source::DecodeFrom(size_t start) {
  const absl::StatusOr<std::string> text = utf16_->Decode(std::string_view(buffer_).substr(start));
  status_.Update(text.status());
  buffer_.replace(start, std::string::npos, text.value_or(""));
}

bool Source::Fill() {
  if (!status_.ok()) return false;
  buffer_.erase(0, std::exchange(position_, 0));
  const size_t kept = buffer_.size();
  buffer_.resize(kept + kMaxLineBytes);
  const size_t read = std::fread(&buffer_[kept], 1, kMaxLineBytes, file_);
  buffer_.resize(kept + read);
  if (utf16_) DecodeFrom(kept);
  if (std::ferror(file_) != 0)
    status_ = absl::UnavailableError(std::generic_category().message(errno));
  if ((bytes_ += read) > kMaxBytes)
    status_ = absl::ResourceExhaustedError("it is larger than 16 GiB");
  return read > 0 && status_.ok();
}

std::optional<std::string_view> Source::NextLine() {
  for (bool more = status_.ok(); status_.ok(); more = Fill()) {
    if (position_ < buffer_.size() && std::exchange(after_return_, false) &&
        buffer_[position_] == '\n')
      ++position_;
    const std::string_view rest = std::string_view(buffer_).substr(position_);
    const size_t length =
        std::find_if(rest.begin(), rest.end(), [](char c) { return c == '\n' || c == '\r'; }) -
        rest.begin();
    if (length > kMaxLineBytes) {
      status_ = absl::ResourceExhaustedError(
          absl::StrCat("line ", line_number_ + 1, " is longer than 1 MiB"));
    } else if (length < rest.size() || (!more && length > 0)) {
      unterminated_ = length == rest.size();
      after_return_ = !unterminated_ && rest[length] == '\r';
      position_ += std::min(length + 1, rest.size());
      ++line_number_;
      return rest.substr(0, length);
    } else if (!more) {
      break;
    }
  }
  return std::nullopt;
}

std::optional<std::string_view> Source::NextBlock() {
  if (!status_.ok() || (position_ == buffer_.size() && !Fill())) return std::nullopt;
  return std::string_view(buffer_).substr(std::exchange(position_, buffer_.size()));
}

}  // namespace gradwatch::daemon
