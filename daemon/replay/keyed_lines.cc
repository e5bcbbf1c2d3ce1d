// JSON Lines and text, with one step on a line, or one value on a line.
#include <algorithm>
#include <map>

#include "base/status.h"
#include "daemon/replay/keyed_rows.h"
#include "daemon/replay/numbers.h"
#include "daemon/replay/printed_lines.h"

namespace gradwatch::daemon {
namespace {

bool IsBoxed(std::string_view line) {
  return line.size() > 1 && line.starts_with('|') && line.ends_with('|');
}

// The 3 of "[rank3]", "RANK 3" or "'rank': 3".
std::string_view RankIn(std::string_view line) {
  for (const std::string_view word : {"rank", "Rank", "RANK"}) {
    // The word's last letter is its rarest, and so the quickest to look for.
    for (size_t end = 0; (end = line.find(word.back(), end) + 1) > 0;) {
      if (!line.substr(0, end).ends_with(word)) continue;
      line.remove_prefix(std::min(line.find_first_not_of(" :=_'\"", end), line.size()));
      return line.substr(0, line.find_first_not_of("0123456789"));
    }
  }
  return {};
}

// How a log spreads a step's values over several lines.
struct Spread {
  std::string step_key;
  bool step_leads = true;
};

// A log spreads its steps if the values for `role` are in boxes, or come about as often as its
// steps and apart from them.
std::optional<Spread> FindSpread(std::string_view head, size_t role, const ColumnChoice& choice) {
  using Mentions = std::map<std::string, std::vector<size_t>>;  // The lines that have each key.
  Mentions step_keys;
  Mentions value_keys;
  size_t together = 0;
  size_t line = 0;
  PrintedLines printed(choice, [&](std::string_view, const std::vector<Pair>& pairs) {
    bool step = false;
    bool value = false;
    for (const Pair& pair : pairs) {
      if (Fit(pair.key, kStepRole, choice) > 0) {
        step = true;
        step_keys[std::string(pair.key)].push_back(line);
      } else if (Fit(pair.key, role, choice) > 0) {
        value = true;
        value_keys[std::string(pair.key)].push_back(line);
      }
    }
    together += step && value ? 1 : 0;
    return absl::OkStatus();
  });
  const std::vector<std::string_view> lines = FirstLines(head);
  for (; line < lines.size(); ++line) printed.Add(lines[line]).IgnoreError();
  if (step_keys.empty() || value_keys.empty()) return std::nullopt;
  const auto count = [](const Mentions::value_type& key) { return key.second.size(); };
  const auto& [step_key, steps] = *std::ranges::max_element(step_keys, {}, count);
  const std::vector<size_t>& values = std::ranges::max_element(value_keys, {}, count)->second;
  if (values.size() < 2 || 10 * together > values.size()) return std::nullopt;
  const bool as_often =
      3 * steps.size() >= 2 * values.size() && 2 * steps.size() <= 3 * values.size();
  if (!as_often && !IsBoxed(Trimmed(lines[values.back()]))) return std::nullopt;
  // The step follows its value only if it does so from the first, at the same distance.
  const bool follows = steps.size() > 1 && values[0] < steps[0] && steps[0] < values[1] &&
                       steps[0] - values[0] == steps[1] - values[1];
  return Spread{step_key, !follows};
}

// Gathers lines into one entry: those of a box, those from one step to the next, or those until a
// key comes again or an evaluation begins.
class LineJoiner {
 public:
  LineJoiner(Spread spread, KeyedRows& keyed) : spread_(std::move(spread)), keyed_(keyed) {}

  absl::Status Add(std::string_view line, const std::vector<Pair>& pairs, uint64_t where,
                   bool incomplete) {
    constexpr size_t kMostPairs = 1000;
    const bool boxed = IsBoxed(line);
    const bool begins = std::ranges::any_of(pairs, [&](const Pair& pair) {
      return !boxed && (values_.contains(pair.key) || IsEvaluationLabel(pair.value) ||
                        (spread_.step_leads && pair.key == spread_.step_key));
    });
    if (std::exchange(boxed_, boxed) != boxed || begins || values_.size() > kMostPairs) {
      GW_RETURN_IF_ERROR(Flush());
    }
    if (pairs.empty()) return absl::OkStatus();
    for (const Pair& pair : pairs) values_.emplace(pair.key, pair.value);
    where_ = where;
    incomplete_ = incomplete;
    return absl::OkStatus();
  }

  absl::Status Flush() {
    const auto values = std::exchange(values_, {});
    std::vector<Pair> pairs;
    pairs.reserve(values.size());
    for (const auto& [key, value] : values) pairs.push_back({key, value});
    return keyed_.Add(pairs, where_, incomplete_);
  }

 private:
  const Spread spread_;
  KeyedRows& keyed_;
  std::map<std::string, std::string, std::less<>> values_;
  uint64_t where_ = 0;
  bool incomplete_ = false;
  bool boxed_ = false;  // The last line was in a box: "| loss | 2.5 |".
};

}  // namespace

absl::Status ReadKeyedLines(Source& source, const ColumnChoice& choice, RowBuilder& rows) {
  KeyedRows keyed(choice, rows);
  std::optional<LineJoiner> joiner;
  for (const size_t role : {kNormRole, kLossRole}) {
    if (const auto spread = FindSpread(source.head(), role, choice)) joiner.emplace(*spread, keyed);
  }
  bool incomplete = false;
  PrintedLines printed(choice, [&](std::string_view text, const std::vector<Pair>& pairs) {
    if (const std::string_view rank = RankIn(text); !rank.empty() && MentionsLoss(text))
      rows.NoteRank(rank);
    return joiner ? joiner->Add(text, pairs, source.line_number(), incomplete)
                  : keyed.Add(pairs, source.line_number(), incomplete);
  });
  uint64_t objects = 0;
  while (const std::optional<std::string_view> line = source.NextLine()) {
    const std::string_view text = Trimmed(*line);
    const bool is_object = text.starts_with('{');
    objects += is_object ? 1 : 0;
    if (is_object && source.unterminated() && !text.ends_with('}')) {
      rows.account.cut_off = true;
      break;
    }
    incomplete = source.unterminated() && !is_object;
    GW_RETURN_IF_ERROR(printed.Add(text));
  }
  GW_RETURN_IF_ERROR(printed.Flush());
  if (joiner) GW_RETURN_IF_ERROR(joiner->Flush());
  rows.account.format = 2 * objects > source.line_number() ? "JSON Lines" : "text";
  return keyed.Finish();
}

}  // namespace gradwatch::daemon
