// What reading and writing TensorBoard's event files share. A record is a length of 8 bytes, its
// check, the bytes of an Event, and their check.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace gradwatch::daemon {

// TensorBoard's messages are few and fixed, so they go by field number.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5 };
enum SummaryField { kValue = 1 };
enum ValueField { kTag = 1, kSimpleValue = 2, kTensorValue = 8 };

inline constexpr size_t kRecordHeaderBytes = 12;
static_assert(std::endian::native == std::endian::little);

inline uint32_t MaskedCrc32c(std::string_view bytes) {
  static constexpr std::array<uint32_t, 256> kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t i = 0; i < table.size(); ++i) {
      table[i] = i;
      for (int bit = 0; bit < 8; ++bit) table[i] = table[i] >> 1 ^ (table[i] % 2 * 0x82F63B78);
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const char byte : bytes) crc = kTable[(crc ^ byte) & 0xFF] ^ crc >> 8;
  return std::rotr(~crc, 15) + 0xA282EAD8;
}

template <class T>
T NumberAt(std::string_view bytes, size_t at) {
  T number;
  std::memcpy(&number, bytes.data() + at, sizeof(T));
  return number;
}

// The length of the Event that follows, if `bytes` begin with a sound header.
inline std::optional<uint64_t> RecordLength(std::string_view bytes) {
  if (bytes.size() < kRecordHeaderBytes ||
      MaskedCrc32c(bytes.substr(0, 8)) != NumberAt<uint32_t>(bytes, 8)) {
    return std::nullopt;
  }
  return NumberAt<uint64_t>(bytes, 0);
}

}  // namespace gradwatch::daemon
