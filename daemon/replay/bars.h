// Which of a progress bar's drawings are rows. Each class follows one bar at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "daemon/replay/drawings.h"

namespace gradwatch::daemon {

// tqdm draws when its count moves, with the values that it still has, and again when it gets new
// values. Only the second is a row.
class TqdmBar {
 public:
  // `values` stands for the loss and the norm in the drawing, and is empty if it has neither.
  // `text` is the whole drawing. Returns whether the values are those of this count.
  bool Draw(std::string_view counter, const std::string& values, std::string_view text);

  // How often a bar has reached its end and begun again.
  int64_t rounds() const { return rounds_; }

 private:
  struct Round {
    bool has_run = false;    // It has been drawn before its end.
    bool from_zero = false;  // Values are set before the count moves, so the last count has none.
    double last_move = 0;
  };

  std::optional<double> total_;
  std::optional<double> count_;
  std::string values_;
  std::string text_;
  Round round_;
  int64_t rounds_ = 0;
  bool redraws_ = false;  // New values have come at a count that was drawn already.
  bool awaits_values_ = false;
};

// Keras draws an epoch's running mean. The bar's last drawing is the epoch's row.
class KerasBar {
 public:
  enum class Drawn : uint8_t { kFirst, kAgain, kEvaluation };

  // "Epoch 2/10" has been printed.
  void NoteHeading() { has_headings_ = is_announced_ = true; }

  Drawn Draw(const KerasDrawing& drawing);

 private:
  bool has_headings_ = false;
  bool is_announced_ = false;
  std::optional<KerasDrawing> last_;  // Of the training bar, without its values.
};

}  // namespace gradwatch::daemon
