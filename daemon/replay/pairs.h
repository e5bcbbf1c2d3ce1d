#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradwatch::daemon {

// A name and the value after it. Both point into the text, or into the PairFinder.
struct Pair {
  std::string_view key;
  std::string_view value;
};

// The keys under which a drawing of tqdm has its count, and the number of bars before it.
inline constexpr std::string_view kBarStepKey = "progress bar step";
inline constexpr std::string_view kBarEpochKey = "progress bar epoch";

bool MentionsLoss(std::string_view text);

// Whether a word such as "val" marks the entry.
bool IsEvaluation(const std::vector<Pair>& pairs);

// The line itself, or a copy in `scratch` without its escape codes.
std::string_view WithoutColour(std::string_view line, std::string& scratch);

// Finds the named values on a line. It is lenient on purpose: logs hold bare NaN, Python's quotes
// and colour codes, none of which a JSON parser takes.
class PairFinder {
 public:
  // "iteration 5/ 500 | lm loss: 1.2E+01", "s:5 trl:10.4": up to three words before each number.
  // A word such as "[eval]" before the loss is given as a value, as JSON's "mode": "eval" is.
  const std::vector<Pair>& InText(std::string_view line);

  // {"step": 5, "train": {"loss": NaN}}. A nested key keeps its parent's: "train/loss".
  const std::vector<Pair>& InJson(std::string_view object);

  // InText or InJson, chosen by how the line begins.
  const std::vector<Pair>& InLine(std::string_view line);

 private:
  bool FindWholeLinePair(std::string_view line);
  void AddCounter(std::string_view last_value, std::string_view value);
  void AddLeadingCounters(std::string_view line);

  std::vector<Pair> pairs_;
  std::string scratch_;
};

}  // namespace gradwatch::daemon
