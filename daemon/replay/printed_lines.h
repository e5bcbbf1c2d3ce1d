#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "daemon/replay/bars.h"
#include "daemon/replay/columns.h"
#include "daemon/replay/pairs.h"

namespace gradwatch::daemon {

// Turns what a program printed into entries of named values: one for a line, and none for the
// drawings of a progress bar that say nothing new.
class PrintedLines {
 public:
  // Gets each entry, and the text that it was found in.
  using Sink = std::function<absl::Status(std::string_view, const std::vector<Pair>&)>;

  PrintedLines(const ColumnChoice& choice, Sink sink) : choice_(choice), sink_(std::move(sink)) {}

  absl::Status Add(std::string_view line);

  // Gives up the drawing that may yet have been replaced. Call it at the end.
  absl::Status Flush();

 private:
  absl::Status AddTqdm(const TqdmDrawing& drawing, std::string_view text, bool is_last);
  absl::Status AddKeras(const KerasDrawing& drawing);
  std::string ValuesIn(const std::vector<Pair>& pairs) const;

  const ColumnChoice& choice_;
  const Sink sink_;
  PairFinder finder_;
  std::string plain_;
  TqdmBar tqdm_;
  KerasBar keras_;
  std::optional<std::string> held_;  // The values of Keras's latest drawing.
};

}  // namespace gradwatch::daemon
