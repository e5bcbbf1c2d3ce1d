#include "base/rank_ranges.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace gradwatch {

std::vector<std::string> RangesOf(std::span<const uint32_t> ranks, bool strides) {
  std::vector<std::string> ranges;
  while (!ranks.empty()) {
    const uint32_t stride = strides && ranks.size() > 1 ? ranks[1] - ranks[0] : 1;
    size_t count = 1;
    while (count < ranks.size() && ranks[count] == ranks[count - 1] + stride) ++count;
    std::string& range = ranges.emplace_back(absl::StrCat(ranks[0]));
    if (count > 1) absl::StrAppend(&range, "-", ranks[count - 1]);
    if (stride > 1) absl::StrAppend(&range, "s", stride);
    ranks = ranks.subspan(count);
  }
  return ranges;
}

std::optional<std::vector<uint32_t>> ParseRanges(std::string_view text, size_t most) {
  std::vector<uint32_t> ranks;
  for (const auto range : absl::StrSplit(std::string(text), '.', absl::SkipEmpty())) {
    const std::vector<std::string> parts = absl::StrSplit(range, absl::ByAnyChar("-s"));
    uint32_t first = 0;
    uint32_t last = 0;
    uint32_t stride = 1;
    if (parts.size() > 3 || !absl::SimpleAtoi(parts[0], &first) ||
        !absl::SimpleAtoi(parts[parts.size() > 1 ? 1 : 0], &last) ||
        (parts.size() == 3 && !absl::SimpleAtoi(parts[2], &stride)) || stride == 0 ||
        last < first || ranks.size() + (last - first) / stride >= most) {
      return std::nullopt;
    }
    for (uint64_t rank = first; rank <= last; rank += stride) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace gradwatch
