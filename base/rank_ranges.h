#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gradwatch {

// Rising ranks as short words, such as "3" and "8-15". With `strides`, "0-6s2" is 0, 2, 4 and 6.
std::vector<std::string> RangesOf(std::span<const uint32_t> ranks, bool strides = false);

// From such words, joined by dots. Empty if the text is anything else, or has over `most` ranks.
std::optional<std::vector<uint32_t>> ParseRanges(std::string_view text, size_t most);

}  // namespace gradwatch
