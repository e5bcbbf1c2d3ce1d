#include "daemon/replay/drawings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "daemon/replay/columns.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr std::string_view kDigits = "0123456789";
// Searches around a candidate stop here, so that a long line of them takes linear time.
constexpr size_t kLongestField = 64;

bool Has(std::string_view text, std::string_view part) { return text.find(part) != kNowhere; }

std::string_view Without(std::string_view leading, std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(leading), text.size()));
}

std::string_view WithoutTrailing(std::string_view trailing, std::string_view text) {
  return text.substr(0, text.find_last_not_of(trailing) + 1);
}

std::string_view LastWord(std::string_view text) {
  text.remove_prefix(text.size() - std::min(text.size(), kLongestField));
  return text.substr(text.find_last_of(" |\b") + 1);
}

bool IsRate(std::string_view field) {
  return !Has(field, "=") && (field.ends_with("/s") || Has(field, "s/"));
}

// "00:05<00:45" or, with no total, "00:05, 9.9it/s". A time of day is neither.
bool BeginsWithTimes(std::string_view text) {
  text = text.substr(0, kLongestField);
  const std::string_view rest = Without("0123456789:", text);
  if (!Has(text.substr(0, text.size() - rest.size()), ":")) return false;
  return rest.starts_with('<') ||
         (rest.starts_with(", ") && IsRate(rest.substr(2, rest.find_first_of(",]", 2) - 2)));
}

// The position that closes the bracket which is open where `text` begins. A narrow terminal cuts
// the closing bracket off.
size_t ClosingBracket(std::string_view text) {
  int depth = 1;
  for (size_t i = 0; i < text.size(); ++i) {
    depth += text[i] == '[' ? 1 : text[i] == ']' ? -1 : 0;
    if (depth == 0) return i;
  }
  return text.size();
}

// What comes before "10%|#   |".
std::string_view DescriptionIn(std::string_view head) {
  head = WithoutTrailing(" ", head);
  if (head.size() > 1 && head.ends_with('|'))
    head = head.substr(0, head.rfind('|', head.size() - 2));
  if (head.ends_with('%')) head = WithoutTrailing(kDigits, head.substr(0, head.size() - 1));
  return head;
}

// What follows the times and the rate.
std::string_view PostfixIn(std::string_view fields) {
  const auto next = [&] {
    fields.remove_prefix(std::min(fields.find(','), fields.size() - 1) + 1);
  };
  if (!fields.empty()) next();
  if (IsRate(fields.substr(0, fields.find(',')))) next();
  return fields;
}

// Whether this is how Keras goes on after the "50/" of "50/500".
bool BeginsKerasBar(std::string_view text) {
  if (text.empty() || !absl::ascii_isdigit(text[0])) return text.starts_with("Unknown ");
  text = Without(kDigits, text);
  if (text.starts_with(" \xE2\x94\x81")) return true;  // Keras 3's heavy line.
  text = text.substr(0, kLongestField);
  if (text.starts_with(" [")) {
    return text.size() > 4 && text[2] != ']' && Without("=>.", text.substr(2)).starts_with("] - ");
  }
  return text.starts_with(" - ") && Without(kDigits, text.substr(3)).starts_with("s - ");
}

}  // namespace

std::optional<TqdmDrawing> FindTqdmDrawing(std::string_view line) {
  for (size_t open = line.find('[', 1); open != kNowhere; open = line.find('[', open + 1)) {
    if (line[open - 1] != ' ') continue;
    std::string_view count = LastWord(line.substr(0, open - 1));
    if (count.empty() || !absl::ascii_isdigit(count[0])) continue;
    const std::string_view head = line.substr(0, open - 1 - count.size());
    const std::string_view inside = line.substr(open + 1);
    const bool after_bar = Has(count, "/") && head.ends_with("| ") && Has(head, "%|");
    if (!after_bar && !BeginsWithTimes(inside)) continue;
    if (!Has(count, "/")) {  // "50it", or "1.2kit".
      const std::string_view unit = Without("0123456789.", count);
      count.remove_suffix(unit.size() - (unit.starts_with('k') || unit.starts_with('M') ? 1 : 0));
    }
    const size_t close = ClosingBracket(inside);
    const std::string_view rest = inside.substr(std::min(close + 1, inside.size()));
    // A `bar_format` may put the postfix, which begins with a comma, after the bracket.
    if (Trimmed(rest).starts_with(',')) return TqdmDrawing{DescriptionIn(head), count, rest, {}};
    return TqdmDrawing{DescriptionIn(head), count, PostfixIn(inside.substr(0, close)), rest};
  }
  return std::nullopt;
}

std::optional<KerasDrawing> FindKerasDrawing(std::string_view line) {
  size_t slash = kNowhere;
  for (size_t each = line.find('/'); each != kNowhere; each = line.find('/', each + 1)) {
    if (BeginsKerasBar(line.substr(each + 1))) slash = each;
  }
  if (slash == kNowhere) return std::nullopt;
  const std::string_view head = WithoutTrailing(kDigits, line.substr(0, slash));
  const auto count = ParseNumber(line.substr(head.size(), slash - head.size()), '.');
  // In "step 50/500 [==>..]", the line says itself what it counts.
  const std::string_view name = LastWord(WithoutTrailing(" ", head));
  if (!count || Fit(name, kStepRole, {}) > 0 || Fit(name, kEpochRole, {}) > 0) return std::nullopt;
  const std::string_view after = line.substr(slash + 1);
  const std::string_view values = after.substr(after.find(' '));
  const auto total = ParseNumber(after.substr(0, after.find(' ')), '.');
  // Keras 3 writes the time that is left, which is then 0s, as it writes the time that it took.
  const bool may_go_on = Has(values, "ETA:") || (Has(values, "\x81 0s ") && !Has(values, " val_"));
  return KerasDrawing{*count, total, values, count == total && !may_go_on};
}

bool IsEpochHeading(std::string_view line) {
  if (line.empty() || !absl::ascii_isdigit(line.back())) return false;
  const std::string_view head = WithoutTrailing("0123456789/", line);
  return WithoutTrailing(": ", head).ends_with("Epoch");
}

}  // namespace gradwatch::daemon
