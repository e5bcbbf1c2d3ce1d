// Telling, from their names, which of a log's columns hold what.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwatch::daemon {

enum ColumnRole : size_t {
  kStepRole,
  kLossRole,
  kNormRole,
  kScaleRole,
  kRateRole,
  kEpochRole,
  kRoles
};

inline constexpr std::string_view kRoleNames[] = {"step",       "loss",          "gradient norm",
                                                  "loss scale", "learning rate", "epoch"};
inline constexpr std::string_view kRoleFlags[] = {"--step",       "--loss",          "--grad-norm",
                                                  "--loss-scale", "--learning-rate", "--epoch"};

// A name for each role. As the user's choice, empty means that it is to be guessed.
using ColumnChoice = std::array<std::string, kRoles>;

// How well a name fits a role; 0 if it does not. A name that the user chose fits, and no other.
int Fit(std::string_view name, size_t role, const ColumnChoice& choice);

// From this fit on, a name says that it is the training loss or the step, and nothing narrower.
inline constexpr int kPlainFit = 6;

// "val", "Test": a word that marks a whole line or row as an evaluation's.
bool IsEvaluationLabel(std::string_view word);

// Whether these names, with this one for the loss, are those of RL or of a GAN.
bool LooksAdversarialOrRl(std::span<const std::string> names, std::string_view loss);

// The error for a log that has numbers under these names, and no name for a loss or a norm.
absl::Status AskForLoss(std::span<const std::string> names);

using ColumnPositions = std::array<std::optional<size_t>, kRoles>;

// The best column for each role. Several that fit the loss or the norm equally well are an error.
absl::StatusOr<ColumnPositions> ChooseColumns(std::span<const std::string> names,
                                              const ColumnChoice& choice);

}  // namespace gradwatch::daemon
