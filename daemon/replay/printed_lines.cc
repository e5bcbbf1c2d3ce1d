#include "daemon/replay/printed_lines.h"

#include <utility>

#include "base/status.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {

absl::Status PrintedLines::Add(std::string_view line) {
  line = Trimmed(line);
  if (line.starts_with('{')) return sink_(line, finder_.InJson(line));
  line = WithoutColour(line, plain_);
  for (std::optional<TqdmDrawing> drawing = FindTqdmDrawing(line); drawing;) {
    const std::optional<TqdmDrawing> next = FindTqdmDrawing(drawing->rest);
    GW_RETURN_IF_ERROR(
        AddTqdm(*drawing, line.substr(0, line.size() - drawing->rest.size()), !next));
    if (!next) return absl::OkStatus();
    line = std::exchange(drawing, next)->rest;
  }
  if (const std::optional<KerasDrawing> drawing = FindKerasDrawing(line)) return AddKeras(*drawing);
  if (IsEpochHeading(line)) {
    GW_RETURN_IF_ERROR(Flush());
    keras_.NoteHeading();
  }
  return sink_(line, finder_.InText(line));
}

absl::Status PrintedLines::Flush() {
  const std::optional<std::string> values = std::exchange(held_, std::nullopt);
  return values ? sink_(*values, finder_.InText(*values)) : absl::OkStatus();
}

// The loss, the norm and the step that a drawing names. Empty if it has no loss and no norm.
std::string PrintedLines::ValuesIn(const std::vector<Pair>& pairs) const {
  std::string values;
  bool measures = false;
  for (const Pair& pair : pairs) {
    const bool is_measure =
        Fit(pair.key, kLossRole, choice_) > 0 || Fit(pair.key, kNormRole, choice_) > 0;
    measures |= is_measure;
    if (is_measure || Fit(pair.key, kStepRole, choice_) > 0) values.append(pair.value).append(" ");
  }
  return measures ? values : "";
}

// The count is the step of the bar's own values, and not of what is printed after the bar.
absl::Status PrintedLines::AddTqdm(const TqdmDrawing& drawing, std::string_view text,
                                   bool is_last) {
  std::string own = std::string(drawing.description).append(" ; ").append(drawing.postfix);
  std::vector<Pair> pairs = finder_.InText(own);
  const std::string values = ValuesIn(pairs);
  if (IsEvaluation(pairs)) {
    GW_RETURN_IF_ERROR(sink_(own, pairs));
  } else if (tqdm_.Draw(drawing.count, values, text)) {
    const std::string rounds = std::to_string(tqdm_.rounds());
    pairs.push_back({kBarStepKey, drawing.count});
    pairs.push_back({kBarEpochKey, rounds});
    GW_RETURN_IF_ERROR(sink_(own, pairs));
  } else if (values.empty()) {  // Its description may name the epoch or the step of what follows.
    if (is_last) own.append(" ; ").append(drawing.rest);
    return sink_(own, finder_.InText(own));
  }
  return is_last ? sink_(drawing.rest, finder_.InLine(drawing.rest)) : absl::OkStatus();
}

absl::Status PrintedLines::AddKeras(const KerasDrawing& drawing) {
  std::vector<Pair> pairs = finder_.InText(drawing.values);
  if (ValuesIn(pairs).empty()) return sink_(drawing.values, pairs);  // As that of `predict`.
  const KerasBar::Drawn drawn = keras_.Draw(drawing);
  if (drawn == KerasBar::Drawn::kEvaluation) {
    pairs.push_back({"label", "evaluate"});
    return sink_(drawing.values, pairs);
  }
  if (drawn == KerasBar::Drawn::kFirst) GW_RETURN_IF_ERROR(Flush());
  held_ = drawing.values;
  return drawing.is_final ? Flush() : absl::OkStatus();
}

}  // namespace gradwatch::daemon
