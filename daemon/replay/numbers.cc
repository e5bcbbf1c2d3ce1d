#include "daemon/replay/numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kLongestNumber = 400;

std::optional<double> ParsePlain(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (end != text.data() + text.size() || text.empty()) return std::nullopt;
  return error == std::errc() ? value : std::strtod(std::string(text).c_str(), nullptr);
}

// Without its group marks, if they are where group marks go.
std::optional<std::string> Ungrouped(std::string_view whole, char decimal_mark) {
  const std::string marks = {decimal_mark == '.' ? ',' : '.', ' ', '\'', '_'};
  std::string digits;
  for (size_t i = 0; i < whole.size(); ++i) {
    const bool is_mark = marks.find(whole[i]) != std::string::npos;
    const bool in_place = (whole.size() - i) % 4 == 0 && i > 0 && absl::ascii_isdigit(whole[i - 1]);
    if (is_mark && (!in_place || digits == "0" || digits == "-0")) return std::nullopt;
    if (!is_mark) digits += whole[i];
  }
  return digits;
}

// The 0.5 of "tensor(0.5, device='cuda:0')", "array([0.5])" or "[0.5]".
std::optional<double> Unwrapped(std::string_view text) {
  const size_t open = text.find('(');
  if (open != std::string_view::npos && IsWrapper(text.substr(0, open)) && text.ends_with(')')) {
    text.remove_prefix(open + 1);
    text = text.substr(0, text.starts_with('[') ? text.find(']') + 1 : text.find_first_of(",)"));
    if (!text.starts_with('[')) return ParsePlain(text);
  }
  if (!text.starts_with('[') || !text.ends_with(']')) return std::nullopt;
  return ParsePlain(Trimmed(text.substr(1, text.size() - 2)));
}

}  // namespace

bool IsWrapper(std::string_view name) {
  return name.starts_with("np.") || name.starts_with("tf.") || name.starts_with("float") ||
         name == "tensor" || name == "metatensor" || name == "array" || name == "Array" ||
         name == "DeviceArray";
}

std::string_view Trimmed(std::string_view text) {
  for (const std::string_view space : {"\xC2\xA0", "\xA0"}) {
    if (text.starts_with(space)) text.remove_prefix(space.size());
    if (text.ends_with(space)) text.remove_suffix(space.size());
  }
  const auto is_padding = [](char c) {
    return c == ' ' || c == '\t' || c == '"' || c == '\'' || c == '\x1A';
  };
  while (!text.empty() && is_padding(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_padding(text.back())) text.remove_suffix(1);
  return text;
}

bool IsMissing(std::string_view text) {
  if (text.empty() || text == "No log") return true;  // The Trainer's table in a notebook.
  if (text.size() > 4 || absl::ascii_isdigit(text.back())) return false;
  const std::string lower = absl::AsciiStrToLower(std::string(text));
  return lower == "na" || lower == "n/a" || lower == "#n/a" || lower == "null" || lower == "none" ||
         lower == "<na>" || lower == "-" || lower == "--" || lower == "\xE2\x80\x94" ||
         lower == "\xE2\x80\x93";
}

std::optional<double> ParseNumber(std::string_view text, char decimal_mark) {
  if (text.size() > kLongestNumber) return std::nullopt;
  if (decimal_mark == '.') {
    if (const std::optional<double> plain = ParsePlain(text)) return plain;
    if (const std::optional<double> inner = Unwrapped(text)) return inner;
  }
  std::string tidy = absl::AsciiStrToLower(absl::StrReplaceAll(
      std::string(text),
      {{"\xE2\x88\x92", "-"}, {"\xC2\xA0", " "}, {"\xE2\x80\xAF", " "}, {"\xE2\x88\x9E", "inf"}}));
  if (tidy.starts_with('+')) tidy.erase(0, 1);
  const bool negative = tidy.starts_with('-');
  for (const char* nan : {"#qnan", "#snan", "#ind", "#num!", "#div/0!", ".nan", "nanq"}) {
    if (tidy.find(nan) != std::string::npos) return std::nan("");
  }
  if (tidy.find("#inf") != std::string::npos || tidy.ends_with(".inf"))
    return negative ? -INFINITY : INFINITY;

  const size_t end = std::min(tidy.find_first_of(std::string{decimal_mark, 'e'}), tidy.size());
  const std::optional<std::string> whole =
      Ungrouped(std::string_view(tidy).substr(0, end), decimal_mark);
  if (!whole) return std::nullopt;
  if (end < tidy.size() && tidy[end] == decimal_mark) tidy[end] = '.';
  return ParsePlain(*whole + tidy.substr(end));
}

std::optional<char> DecimalMarkOf(std::string_view text) {
  const bool as_point = ParseNumber(text, '.').has_value();
  const bool as_comma = ParseNumber(text, ',').has_value();
  if (as_point == as_comma) return std::nullopt;
  return as_point ? '.' : ',';
}

std::optional<int64_t> ParseStep(std::string_view text, char decimal_mark) {
  constexpr double kLargest = 0x1p53;
  text = Trimmed(text.substr(0, text.find('/')));
  // A step has no fraction, so a mark that would give it one groups its digits.
  for (const char mark : {decimal_mark, decimal_mark == '.' ? ',' : '.'}) {
    const std::optional<double> value = ParseNumber(text, mark);
    if (value && std::fabs(*value) <= kLargest && *value == std::floor(*value))
      return static_cast<int64_t>(*value);
  }
  return std::nullopt;
}

}  // namespace gradwatch::daemon
