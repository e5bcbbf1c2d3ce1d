// JSON Lines and text, with one step on a line, or one value on a line.
#include <algorithm>
#include <map>

#include "base/status.h"
#include "daemon/replay/keyed_rows.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

// Whether steps and losses come about as often as each other, and never on the same line.
bool SpreadsOverLines(std::string_view head, const ColumnChoice& choice) {
  PairFinder finder;
  std::map<std::string, size_t> steps;
  std::map<std::string, size_t> losses;
  size_t together = 0;
  for (const std::string_view line : FirstLines(head)) {
    bool step = false;
    bool loss = false;
    for (const Pair& pair : finder.InLine(line)) {
      if (Fit(pair.key, kStepRole, choice) > 0) step = ++steps[std::string(pair.key)] > 0;
      if (Fit(pair.key, kLossRole, choice) > 0) loss = ++losses[std::string(pair.key)] > 0;
    }
    together += step && loss ? 1 : 0;
  }
  const auto most = [](const auto& counts) {
    size_t count = 0;
    for (const auto& entry : counts) count = std::max(count, entry.second);
    return static_cast<double>(count);
  };
  return together == 0 && most(losses) >= 2 && most(steps) >= 0.8 * most(losses) &&
         most(steps) <= 1.25 * most(losses) + 1;
}

// Gathers lines into one entry, until a key comes again or a box begins or ends.
class LineJoiner {
 public:
  explicit LineJoiner(KeyedRows& keyed) : keyed_(keyed) {}

  absl::Status Add(std::string_view line, const std::vector<Pair>& pairs, uint64_t where) {
    constexpr size_t kMostPairs = 1000;
    const bool repeats =
        std::ranges::any_of(pairs, [&](const Pair& pair) { return values_.contains(pair.key); });
    const bool boxed = line.size() > 1 && line.starts_with('|') && line.ends_with('|');
    if (std::exchange(boxed_, boxed) != boxed || repeats || values_.size() > kMostPairs) {
      GW_RETURN_IF_ERROR(Flush());
    }
    for (const Pair& pair : pairs) values_.emplace(pair.key, pair.value);
    where_ = where;
    return absl::OkStatus();
  }

  absl::Status Flush() {
    const auto values = std::exchange(values_, {});
    std::vector<Pair> pairs;
    pairs.reserve(values.size());
    for (const auto& [key, value] : values) pairs.push_back({key, value});
    return keyed_.Add(pairs, where_, false);
  }

 private:
  KeyedRows& keyed_;
  std::map<std::string, std::string, std::less<>> values_;
  uint64_t where_ = 0;
  bool boxed_ = false;  // The last line was in one: "| loss | 2.5 |".
};

}  // namespace

absl::Status ReadKeyedLines(Source& source, const ColumnChoice& choice, RowBuilder& rows) {
  KeyedRows keyed(choice, rows);
  std::optional<LineJoiner> joiner;
  if (SpreadsOverLines(source.head(), choice)) joiner.emplace(keyed);
  PairFinder finder;
  uint64_t objects = 0;
  while (const std::optional<std::string_view> line = source.NextLine()) {
    const std::string_view text = Trimmed(*line);
    const bool is_object = text.starts_with('{');
    objects += is_object ? 1 : 0;
    if (is_object && source.unterminated() && !text.ends_with('}')) {
      rows.account.cut_off = true;
      break;
    }
    const std::vector<Pair>& pairs = finder.InLine(text);
    GW_RETURN_IF_ERROR(
        joiner ? joiner->Add(text, pairs, source.line_number())
               : keyed.Add(pairs, source.line_number(), source.unterminated() && !is_object));
  }
  if (joiner) GW_RETURN_IF_ERROR(joiner->Flush());
  rows.account.format = 2 * objects > source.line_number() ? "JSON Lines" : "text";
  return keyed.Finish();
}

}  // namespace gradwatch::daemon
