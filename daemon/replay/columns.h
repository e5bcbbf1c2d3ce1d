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

enum ColumnRole : size_t { kStepRole, kLossRole, kNormRole, kScaleRole, kRateRole, kRoles };

inline constexpr std::string_view kRoleNames[] = {"step", "loss", "gradient norm", "loss scale",
                                                  "learning rate"};
inline constexpr std::string_view kRoleFlags[] = {"--step", "--loss", "--grad-norm", "--loss-scale",
                                                  "--learning-rate"};

// A name for each role. As the user's choice, empty means that it is to be guessed.
using ColumnChoice = std::array<std::string, kRoles>;

// How well a name fits a role; 0 if it does not. A name that the user chose fits, and no other.
int Fit(std::string_view name, size_t role, const ColumnChoice& choice);

using ColumnPositions = std::array<std::optional<size_t>, kRoles>;

// The best column for each role. Two that fit the loss or the norm equally well are an error.
absl::StatusOr<ColumnPositions> ChooseColumns(std::span<const std::string> names,
                                              const ColumnChoice& choice);

}  // namespace gradwatch::daemon
