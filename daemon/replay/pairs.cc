#include "daemon/replay/pairs.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

void AppendWithoutColour(std::string_view line, std::string& out) {
  for (size_t escape = 0; (escape = line.find('\x1B')) != std::string_view::npos;) {
    out.append(line.substr(0, escape));
    const auto end = std::find_if(line.begin() + escape, line.end(), absl::ascii_isalpha);
    line.remove_prefix(std::min<size_t>(end - line.begin() + 1, line.size()));
  }
  out.append(line);
}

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

// "np.float64(0.5)", "array([0.5])": a number as Python prints its object.
bool IsWrapper(std::string_view token, std::string_view rest) {
  return rest.starts_with('(') &&
         (token.starts_with("np.") || token.starts_with("tf.") || token.starts_with("float") ||
          token == "tensor" || token == "array" || token == "Array");
}

// The position of the quote that ends the string which begins at `open`.
size_t EndOfString(std::string_view text, size_t open) {
  size_t i = open + 1;
  while (i < text.size() && text[i] != text[open]) i += text[i] == '\\' ? 2 : 1;
  return std::min(i, text.size());
}

}  // namespace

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

// "Epoch [3][50/500]": `value` is in a second bracket, right after the last pair's.
bool PairFinder::AddEpochAndStep(std::string_view before, std::string_view value) {
  if (pairs_.empty() || value.find('/') == std::string_view::npos) return true;
  Pair& last = pairs_.back();
  std::string between(before.substr(last.value.data() + last.value.size() - before.data()));
  std::erase(between, ' ');
  if (between != "][" && between != "](") return true;
  const std::string label = absl::AsciiStrToLower(std::string(last.key));
  if (absl::StrContains(label, "val") || absl::StrContains(label, "test")) return false;
  last.key = "epoch";
  pairs_.push_back({"iter", value});
  return true;
}

const std::vector<Pair>& PairFinder::InText(std::string_view line) {
  pairs_.clear();
  if (line.find('\x1B') != std::string_view::npos) {
    scratch_.clear();
    AppendWithoutColour(line, scratch_);
    line = scratch_;
  }
  if (FindWholeLinePair(line)) return pairs_;
  constexpr size_t kKeyWords = 3;
  std::array<size_t, kKeyWords> starts{};  // Of the last words.
  size_t words = 0;
  size_t key_end = 0;
  bool key_closed = false;  // By ':' or '='; a word after that begins another.
  for (size_t i = 0; i < line.size();) {
    if (!IsWordPart(line[i])) {
      const char c = line[i++];
      key_closed |= c == ':' || c == '=';
      if (c == '|' || c == ',' || c == ';' || c == ']' || c == '{') words = 0;
      continue;
    }
    const size_t start = i;
    // A comma between digits is part of the number: 12,000.
    while (i < line.size() && (IsWordPart(line[i]) || (line[i] == ',' && i + 1 < line.size() &&
                                                       absl::ascii_isdigit(line[i - 1]) &&
                                                       absl::ascii_isdigit(line[i + 1])))) {
      ++i;
    }
    std::string_view token = line.substr(start, i - start);
    if (token.size() > 1 && token.back() == '.') token.remove_suffix(1);
    if (IsValue(token)) {
      if (words > 0) {
        const size_t first = starts[(words - std::min(words, kKeyWords)) % kKeyWords];
        pairs_.push_back({line.substr(first, key_end - first), token});
      } else if (!AddEpochAndStep(line.substr(0, start), token)) {
        pairs_.clear();
        break;
      }
      words = 0;
      key_closed = false;
    } else if (token == "-" || token == "--" || (key_closed && IsFlag(token))) {
      words = 0;
    } else if (token != "tensor" && !(key_closed && IsWrapper(token, line.substr(i)))) {
      if (std::exchange(key_closed, false)) words = 0;
      starts[words++ % kKeyWords] = start;
      key_end = i;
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
      lists += c == '[' ? 1 : -1;
      key = {};
    } else if (IsWordPart(c)) {
      const size_t start = i;
      while (i + 1 < object.size() && IsWordPart(object[i + 1])) ++i;
      const std::string_view token = object.substr(start, i + 1 - start);
      if (!IsWrapper(token, object.substr(i + 1))) add(token);
    }
  }
  return pairs_;
}

}  // namespace gradwatch::daemon
