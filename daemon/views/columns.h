#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>

#include "daemon/store/stores.h"

namespace gradwatch::daemon {

// Sequences, with both ends included.
struct Stretch {
  uint64_t first = 0;
  uint64_t last = kMaxSequence;
  uint64_t columns = 160;  // The most recorded steps to show of it.
};

// Adds what the recorded steps show: `columns`, `series` of layers, ranks and tensors, and
// perhaps `headroom`, for which more steps are read.
void AddColumns(History& history, std::span<const Incident> incidents, Stretch stretch,
                bool with_headroom, nlohmann::json& page);

}  // namespace gradwatch::daemon
