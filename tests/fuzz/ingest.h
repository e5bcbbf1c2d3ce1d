#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwatch::testing {

// The fuzz target of ingest. Whatever a daemon accepts of a recording, it must be able to store,
// show, restart from and read back. Returns how many steps that was.
absl::StatusOr<uint64_t> FuzzIngest(std::string_view frames);

}  // namespace gradwatch::testing
