#include "daemon/archive/keys.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/rank_ranges.h"
#include "base/text.h"

namespace gradwatch::daemon {
namespace {

// In a head's name, they lie between the node and the story.
constexpr int64_t HeadName::*kHeadNumbers[] = {
    &HeadName::serial, &HeadName::heard,    &HeadName::next_sequence, &HeadName::saves,
    &HeadName::safe,   &HeadName::severity, &HeadName::claim,         &HeadName::has_tensors};

}  // namespace

std::string KeyPart(std::string_view name) {
  constexpr size_t kMaxBytes = 200;
  constexpr size_t kKeptBytes = 160;
  std::string part;
  for (const char c : name) {
    const bool plain =
        absl::ascii_isalnum(c) || c == '-' || c == '_' || (c == '.' && !part.empty());
    part += plain ? std::string(1, c) : absl::StrFormat("~%02x", static_cast<unsigned char>(c));
  }
  if (part.size() <= kMaxBytes) return part;
  return absl::StrFormat("%s~-%016x", part.substr(0, kKeptBytes), StableHash(name));
}

std::string FolderOf(const AttemptRow& attempt) {
  return absl::StrCat(KeyPart(OwnerOrOwn(attempt.owner)), "/", KeyPart(attempt.job), "/",
                      KeyPart(attempt.name));
}

std::string NodeOf(const AttemptRow& attempt) {
  return absl::StrFormat("%016x",
                         StableHash(absl::StrFormat("%s %.6f", attempt.node, attempt.started)));
}

std::string HeadName::Text() const {
  // Ranks that do not fit count as missing until the head is read.
  constexpr size_t kMaxRankBytes = 72;
  std::string text;
  for (const std::string& range : RangesOf(ranks, /*strides=*/true)) {
    if (text.size() < kMaxRankBytes) absl::StrAppend(&text, text.empty() ? "" : ".", range);
  }
  absl::StrAppend(&text, "_", node);
  for (const auto number : kHeadNumbers) absl::StrAppend(&text, "_", this->*number);
  return absl::StrCat(text, "_", story);
}

std::optional<HeadName> HeadName::Parse(const std::string& text) {
  constexpr size_t kMaxRanks = 4096;
  const std::vector<std::string> fields = absl::StrSplit(text, '_');
  if (fields.size() < std::size(kHeadNumbers) + 3) return std::nullopt;
  std::optional<std::vector<uint32_t>> ranks = ParseRanges(fields[0], kMaxRanks);
  if (!ranks) return std::nullopt;
  HeadName name{.ranks = *std::move(ranks), .node = fields[1]};
  auto field = fields.begin() + 2;
  for (const auto number : kHeadNumbers) {
    if (!absl::SimpleAtoi(*field++, &(name.*number))) return std::nullopt;
  }
  name.story = *field;
  return name;
}

}  // namespace gradwatch::daemon
