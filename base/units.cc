#include "base/units.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace gradwatch {
namespace {

struct Term {
  double number = 0;
  absl::string_view unit;
};

// Takes a finite number and the letters after it off the front of `text`.
std::optional<Term> TakeTerm(absl::string_view& text) {
  Term term;
  absl::ConsumePrefix(&text, "+");
  const auto [end, error] = absl::from_chars(text.data(), text.data() + text.size(), term.number);
  const absl::string_view digits = text.substr(0, end - text.data());
  if (error != std::errc() || digits.find_first_not_of("0123456789.eE+-") != digits.npos ||
      std::signbit(term.number)) {
    return std::nullopt;
  }
  text = absl::StripLeadingAsciiWhitespace(text.substr(digits.size()));
  term.unit = text.substr(0, std::ranges::find_if_not(text, absl::ascii_isalpha) - text.begin());
  text = absl::StripLeadingAsciiWhitespace(text.substr(term.unit.size()));
  return term;
}

// Case matters, since 1M may mean a month.
std::optional<Seconds> SecondsIn(absl::string_view unit) {
  constexpr std::pair<const char*, Seconds> kUnits[] = {{"ns", 1e-9},
                                                        {"us", 1e-6},
                                                        {"ms", 1e-3},
                                                        {"s sec secs second seconds", 1},
                                                        {"m min mins minute minutes", 60},
                                                        {"h hr hrs hour hours", 3600},
                                                        {"d day days", 86'400},
                                                        {"w week weeks", 604'800}};
  for (const auto& [names, seconds] : kUnits) {
    for (const absl::string_view name : absl::StrSplit(names, ' ')) {
      if (name == unit) return seconds;
    }
  }
  return std::nullopt;
}

std::optional<double> BytesIn(absl::string_view unit) {
  const std::string lower = absl::AsciiStrToLower(unit);
  const absl::string_view prefix = absl::StripSuffix(lower, "b");
  if (prefix.empty()) return 1;
  const size_t power = absl::string_view("kmgtp").find(prefix.front());
  if (power == prefix.npos || (prefix.size() > 1 && prefix.substr(1) != "i")) return std::nullopt;
  return std::pow(prefix.size() > 1 ? 1024 : 1000, power + 1);
}

absl::Status NotUnderstood(const char* wanted, std::string_view text) {
  return absl::InvalidArgumentError(absl::StrCat(wanted, ", not '", std::string(text), "'"));
}

}  // namespace

absl::StatusOr<Seconds> ParseSeconds(std::string_view text) {
  constexpr char kWanted[] = "a time above 0 in ms, s, m, h, d or w, such as 90s or 1h30m";
  absl::string_view rest = absl::StripAsciiWhitespace({text.data(), text.size()});
  if (rest == "inf") return INFINITY;
  Seconds total = 0;
  for (bool first = true; !rest.empty(); first = false) {
    const std::optional<Term> term = TakeTerm(rest);
    if (!term) return NotUnderstood(kWanted, text);
    const bool bare = first && rest.empty() && term->unit.empty();
    const std::optional<Seconds> unit = SecondsIn(bare ? "s" : term->unit);
    if (!unit) return NotUnderstood(kWanted, text);
    total += term->number * *unit;
  }
  if (total <= 0) return NotUnderstood(kWanted, text);
  return total;
}

absl::StatusOr<uint64_t> ParseBytes(std::string_view text) {
  constexpr char kWanted[] = "a size from 1MB to 1PiB, such as 512MiB or 1.5GiB";
  absl::string_view rest = absl::StripAsciiWhitespace({text.data(), text.size()});
  const std::optional<Term> term = TakeTerm(rest);
  if (!term || !rest.empty()) return NotUnderstood(kWanted, text);
  const double bytes = term->number * BytesIn(term->unit).value_or(0);
  if (bytes < 1e6 || bytes > 0x1p50) return NotUnderstood(kWanted, text);
  return static_cast<uint64_t>(bytes);
}

}  // namespace gradwatch
