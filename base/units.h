// Times and sizes as people write them. Text that is not understood whole is an error, whose
// message goes on from "--flag takes " or "key must be ". deploy/helm has the same grammar, as a
// schema.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/clock.h"

namespace gradwatch {

// "90s", "1.5 hours", "1h30m", "inf", or a bare number of seconds. It is above 0.
absl::StatusOr<Seconds> ParseSeconds(std::string_view text);

// "1.5GiB", "512 MB", "2Gi", or a bare number of bytes, from 1 MB to 1 PiB. Case does not matter.
// K, M, G, T and P are powers of 1,000, and Ki, Mi, Gi, Ti and Pi are powers of 1,024.
absl::StatusOr<uint64_t> ParseBytes(std::string_view text);

}  // namespace gradwatch
