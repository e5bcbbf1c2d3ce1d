// Numbers as people and their tools write them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace gradwatch::daemon {

std::string_view Trimmed(std::string_view text);

// Empty, "NA", "null" and the like: no value was logged. That is not NaN, which is a value.
bool IsMissing(std::string_view text);

// "tensor", "np.float64": what Python prints before a number in brackets.
bool IsWrapper(std::string_view name);

// `decimal_mark` is '.' or ','. The other one, spaces and apostrophes may group digits in threes.
std::optional<double> ParseNumber(std::string_view text, char decimal_mark);

// The decimal mark that a number must be using, if it shows: "0,25" does, and "1,250" does not.
std::optional<char> DecimalMarkOf(std::string_view text);

// A whole number, which may be followed by "/total".
std::optional<int64_t> ParseStep(std::string_view text, char decimal_mark);

}  // namespace gradwatch::daemon
