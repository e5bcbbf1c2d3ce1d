#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace gradwatch::testing {

// A recording, as in tests/fixtures, is frames of one byte, a length in four (little-endian), and
// a Batch. The byte's low two bits pick a stream, the next ends that stream afterwards, and the
// rest are seconds that pass first.
struct Frame {
  uint8_t control = 0;
  std::string batch;
};

inline std::vector<Frame> SplitFrames(std::string_view recording) {
  std::vector<Frame> frames;
  for (uint32_t length = 0; recording.size() > sizeof(length);) {
    std::memcpy(&length, &recording[1], sizeof(length));
    const std::string_view batch = recording.substr(1 + sizeof(length), length);
    frames.push_back({static_cast<uint8_t>(recording[0]), std::string(batch)});
    recording.remove_prefix(1 + sizeof(length) + batch.size());
  }
  return frames;
}

inline std::string JoinFrames(const std::vector<Frame>& frames) {
  std::string recording;
  for (const Frame& frame : frames) {
    const auto length = static_cast<uint32_t>(frame.batch.size());
    recording += static_cast<char>(frame.control);
    recording.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(frame.batch);
  }
  return recording;
}

}  // namespace gradwatch::testing
