// Finding one drawing of a progress bar in a line. The results point into the line.
#pragma once

#include <optional>
#include <string_view>

namespace gradwatch::daemon {

// "Epoch 2:  10%|#   | 50/500 [00:05<00:45, 9.9it/s, loss=2.5]", also with no bar or no total.
struct TqdmDrawing {
  std::string_view description;  // "Epoch 2:"
  std::string_view count;        // "50/500"
  std::string_view postfix;      // "loss=2.5"
  std::string_view rest;         // What was printed after the drawing.
};

// The first drawing in the line.
std::optional<TqdmDrawing> FindTqdmDrawing(std::string_view line);

// "50/500 [==>.....] - ETA: 3s - loss: 2.5", or the same from Keras 3 or with `verbose=2`.
struct KerasDrawing {
  double count = 0;
  std::optional<double> total;
  std::string_view values;
  bool is_final = false;  // The bar is sure not to be drawn again.
};

// The last drawing in the line.
std::optional<KerasDrawing> FindKerasDrawing(std::string_view line);

// Whether the line ends in "Epoch 2/10", which Keras prints above each bar.
bool IsEpochHeading(std::string_view line);

}  // namespace gradwatch::daemon
