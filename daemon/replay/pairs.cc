#include "daemon/replay/pairs.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "daemon/replay/columns.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

bool IsWordPart(char c) {
  return absl::ascii_isalnum(c) || c == '_' || c == '/' || c == '.' || c == '-' || c == '+';
}

bool IsValue(std::string_view token) {
  if (token.front() == '-' || token.front() == '+') token.remove_prefix(1);
  if (token.empty()) return false;
  if (absl::ascii_isdigit(token[token.size() > 1 && token[0] == '.' ? 1 : 0])) return true;
  const absl::string_view word(token.data(), token.size());
  return absl::EqualsIgnoreCase(word, "nan") || absl::EqualsIgnoreCase(word, "inf") ||
         absl::EqualsIgnoreCase(word, "infinity");
}

// Values that are no numbers, and so no part of the next key.
bool IsFlag(std::string_view token) {
  constexpr std::string_view kFlags[] = {"no", "No", "yes", "Yes", "True", "False", "None"};
  return std::find(std::begin(kFlags), std::end(kFlags), token) != std::end(kFlags);
}

// "50/500".
bool IsCounter(std::string_view value) { return std::ranges::count(value, '/') == 1; }

// The last words before a number, which are its key.
class KeyWords {
 public:
  void AddWord(std::string_view word) {
    if (std::exchange(closed_, false)) Clear();
    starts_[count_++ % kMost] = word.data();
    end_ = word.data() + word.size();
  }

  void AddMark(char c) {
    closed_ |= c == ':' || c == '=';
    if (c == '(' || c == '[') before_bracket_ = count_;
    if (c == ')') before_bracket_ = 0;
    if (c == '|' || c == ',' || c == ';' || c == ']' || c == '{') Clear();
  }

  // In "Loss (Wed Jan 15", the words outside the bracket do not name the number.
  std::string_view Take() {
    const size_t words = count_ > before_bracket_ ? count_ - before_bracket_ : count_;
    const char* const start =
        words == 0 ? end_ : starts_[(count_ - std::min(words, kMost)) % kMost];
    Clear();
    closed_ = false;
    return {start, end_};
  }

  void Clear() { count_ = before_bracket_ = 0; }
  bool closed() const { return closed_; }

 private:
  static constexpr size_t kMost = 3;

  std::array<const char*, kMost> starts_{};
  const char* end_ = nullptr;
  size_t count_ = 0;
  size_t before_bracket_ = 0;  // How many words come before a bracket that is still open.
  bool closed_ = false;        // By ':' or '='; a word after that begins another key.
};

// Finds the word that marks a line as an evaluation's: one before the first loss, and outside its
// key.
class Label {
 public:
  void AddWord(std::string_view word) {
    if (!past_loss_ && word_.empty() && IsEvaluationLabel(word)) word_ = word;
  }

  // Empty, except at the first loss of a line that has such a word.
  std::string_view Before(std::string_view key, std::string_view value) {
    if (key == word_ && value.find('.') != std::string_view::npos) word_ = {};  // "val 2.5".
    if (past_loss_ || !MentionsLoss(key)) return {};
    past_loss_ = true;
    return !word_.empty() && word_.data() < key.data() ? word_ : std::string_view();
  }

 private:
  std::string_view word_;
  bool past_loss_ = false;
};

// The number after "Loss at step" is a step. Other keys come back whole, in second place.
std::pair<std::string_view, std::string_view> SplitAtPreposition(std::string_view key) {
  if (std::ranges::count(key, ' ') == 2) {
    const std::string_view before = key.substr(0, key.find(' '));
    const std::string_view rest = key.substr(before.size());
    if (MentionsLoss(before) && (rest.starts_with(" at ") || rest.starts_with(" after "))) {
      return {before, key.substr(key.rfind(' ') + 1)};
    }
  }
  return {{}, key};
}

// A comma between digits is part of a number: 12,000.
size_t EndOfToken(std::string_view line, size_t i) {
  while (i < line.size() && (IsWordPart(line[i]) || (line[i] == ',' && i + 1 < line.size() &&
                                                     absl::ascii_isdigit(line[i - 1]) &&
                                                     absl::ascii_isdigit(line[i + 1])))) {
    ++i;
  }
  return i;
}

// The position of the quote that ends the string which begins at `open`.
size_t EndOfString(std::string_view text, size_t open) {
  size_t i = open + 1;
  while (i < text.size() && text[i] != text[open]) i += text[i] == '\\' ? 2 : 1;
  return std::min(i, text.size());
}

}  // namespace

std::string_view WithoutColour(std::string_view line, std::string& scratch) {
  if (line.find('\x1B') == std::string_view::npos) return line;
  scratch.clear();
  for (size_t escape = 0; (escape = line.find('\x1B')) != std::string_view::npos;) {
    scratch.append(line.substr(0, escape));
    const auto end = std::find_if(line.begin() + escape, line.end(), absl::ascii_isalpha);
    line.remove_prefix(std::min<size_t>(end - line.begin() + 1, line.size()));
  }
  return scratch.append(line);
}

bool MentionsLoss(std::string_view text) {
  return text.find("loss") != std::string_view::npos || text.find("Loss") != std::string_view::npos;
}

bool IsEvaluation(const std::vector<Pair>& pairs) {
  return std::ranges::any_of(pairs, [](const Pair& pair) { return IsEvaluationLabel(pair.value); });
}

const std::vector<Pair>& PairFinder::InLine(std::string_view line) {
  line = Trimmed(line);
  return line.starts_with('{') ? InJson(line) : InText(line);
}

// "| loss | 2.5 |", and "10 train 2.5", whose first number is the step.
bool PairFinder::FindWholeLinePair(std::string_view line) {
  const bool boxed = line.size() > 1 && line.front() == '|' && line.back() == '|';
  if (boxed) line = line.substr(1, line.size() - 2);
  const size_t last = line.rfind(boxed ? '|' : ' ');
  if (last == std::string_view::npos) return false;
  const size_t first = boxed ? 0 : line.find_first_not_of("0123456789");
  if (!boxed && (first == 0 || first >= last || line[first] != ' ')) return false;
  const std::string_view key = Trimmed(line.substr(first, last - first));
  const std::string_view value = Trimmed(line.substr(last + 1));
  if (value.empty() || !IsValue(value) || !std::ranges::all_of(key, IsWordPart)) return false;
  if (!boxed) pairs_.push_back({"step", line.substr(0, first)});
  pairs_.push_back({key, value});
  return true;
}

// "Epoch [3][50/500]", "Train: 3 [50/500", "[3/9][50/500]": an epoch, and then a step with no key.
void PairFinder::AddCounter(std::string_view last_value, std::string_view value) {
  const std::string_view between(last_value.data() + last_value.size(), value.data());
  if (!IsCounter(value) || between.find_first_not_of(" \t[](),:|-") != std::string_view::npos)
    return;
  if (!pairs_.empty() && pairs_.back().value.data() == last_value.data()) {
    const std::string label = absl::AsciiStrToLower(std::string(pairs_.back().key));
    if (!absl::StrContains(label, "epoch") && !label.ends_with("train")) return;
    if (Fit(label, kStepRole, {}) > 0) return;
    pairs_.pop_back();
  } else if (between != "][" || !IsCounter(last_value)) {
    return;
  }
  pairs_.push_back({"epoch", last_value});
  pairs_.push_back({"bracketed step", value});
}

// torchtune's "2|150|Loss: 2.5" begins with the epoch and the step.
void PairFinder::AddLeadingCounters(std::string_view line) {
  const size_t end = line.find("|Loss:");
  if (end == std::string_view::npos) return;
  const std::string_view head = line.substr(0, end);
  const std::string_view counters = head.substr(head.find_last_not_of("0123456789|") + 1);
  const size_t first = counters.find('|');
  if (first == 0 || first == std::string_view::npos || counters.ends_with('|')) return;
  pairs_.push_back({"epoch", counters.substr(0, first)});
  pairs_.push_back({"step", counters.substr(counters.rfind('|') + 1)});
}

const std::vector<Pair>& PairFinder::InText(std::string_view line) {
  pairs_.clear();
  line = WithoutColour(line, scratch_);
  if (FindWholeLinePair(line)) return pairs_;
  AddLeadingCounters(line);
  KeyWords words;
  std::string_view last_value;
  std::string_view subject;  // The "Loss" of "Loss at step 5: 2.5".
  Label label;
  for (size_t i = 0; i < line.size();) {
    if (!IsWordPart(line[i])) {
      words.AddMark(line[i++]);
      continue;
    }
    const size_t start = std::exchange(i, EndOfToken(line, i));
    std::string_view token = line.substr(start, i - start);
    if (token.size() > 1 && token.back() == '.') token.remove_suffix(1);
    if (IsValue(token)) {
      const std::string_view key = words.Take();
      if (line.substr(i).starts_with("%|")) continue;  // A bar that is cut off, or has no count.
      if (!key.empty()) {
        if (const std::string_view word = label.Before(key, token); !word.empty()) {
          pairs_.push_back({"label", word});
        }
        const auto [before, name] = SplitAtPreposition(key);
        pairs_.push_back({name, token});
        subject = before;
      } else if (!subject.empty() && line.substr(0, start).ends_with(": ")) {
        pairs_.push_back({std::exchange(subject, {}), token});
      } else if (!last_value.empty()) {
        AddCounter(last_value, token);
      }
      last_value = token;
    } else if (token == "-" && line.substr(i).starts_with('>')) {
      words.AddMark('=');
    } else if (token == "-" || token == "--" || (words.closed() && IsFlag(token))) {
      words.Clear();
    } else if (!line.substr(i).starts_with('(') || !IsWrapper(token)) {
      label.AddWord(token);
      words.AddWord(token);
    }
  }
  return pairs_;
}

const std::vector<Pair>& PairFinder::InJson(std::string_view object) {
  constexpr size_t kLongestKey = 512;
  constexpr size_t kScratchBytes = 1 << 20;
  pairs_.clear();
  scratch_.clear();
  scratch_.reserve(kScratchBytes);  // So that keys in it never move.
  std::string_view parent;
  std::string_view key;
  int depth = 0;
  int lists = 0;
  const auto add = [&](std::string_view value) {
    if (key.empty() || lists > 0 || depth > 2) return;
    if (depth == 2) {
      if (parent.size() + key.size() > kLongestKey ||
          scratch_.size() + kLongestKey >= kScratchBytes)
        return;
      const size_t start = scratch_.size();
      key = std::string_view(scratch_.append(parent).append("/").append(key)).substr(start);
    }
    pairs_.push_back({std::exchange(key, {}), Trimmed(value)});
  };
  for (size_t i = 0; i < object.size(); ++i) {
    const char c = object[i];
    if (c == '"' || c == '\'') {
      const size_t end = EndOfString(object, i);
      const std::string_view text = object.substr(i + 1, end - i - 1);
      const size_t next = object.find_first_not_of(" \t\r\n", end + 1);
      if (next != std::string_view::npos && object[next] == ':') {
        key = text;
      } else {
        add(text);
      }
      i = end;
    } else if (c == '{' || c == '}') {
      depth += c == '{' ? 1 : -1;
      if (c == '{' && depth == 2) parent = key;
      key = {};
    } else if (c == '[' || c == ']') {
      // A list of one number is that number.
      const size_t end = c == '[' ? object.find_first_of("[]{,", i + 1) : std::string_view::npos;
      if (end != std::string_view::npos && object[end] == ']') {
        const std::string_view only = object.substr(i, end + 1 - i);
        if (ParseNumber(only, '.')) add(only);
      }
      lists += c == '[' ? 1 : -1;
      key = {};
    } else if (IsWordPart(c)) {
      const size_t start = i;
      while (i + 1 < object.size() && IsWordPart(object[i + 1])) ++i;
      const std::string_view token = object.substr(start, i + 1 - start);
      if (!object.substr(i + 1).starts_with('(') || !IsWrapper(token)) add(token);
    }
  }
  return pairs_;
}

}  // namespace gradwatch::daemon
