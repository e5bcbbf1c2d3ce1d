// The checkpoints that ranks declared while their daemon was away. The file lies in the data
// folder, so that no command takes an older checkpoint for the newest.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "proto/records.h"

namespace gradwatch {

inline constexpr int64_t kMaxUnheardBytes = int64_t{16} << 20;

// The file of the attempt that has this id in the store.
std::string UnheardFile(const std::string& data_folder, int64_t attempt);

// Does nothing if `path` is not such a file, cannot be written, or is full. Its last quarter
// is kept for checkpoints without their readings.
void AppendUnheard(const std::string& path, uint32_t rank, std::span<const Checkpoint> checkpoints);

// Each is for DecodeCheckpoint.
std::vector<std::string> ReadUnheard(const std::string& path);

}  // namespace gradwatch
