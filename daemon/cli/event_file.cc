#include "daemon/cli/event_file.h"

#include <google/protobuf/unknown_field_set.h>

#include <array>
#include <bit>
#include <cfloat>
#include <cmath>

namespace gradwatch::daemon {
namespace {

// TensorBoard's messages are few and fixed, so they are written by field number.
using Message = google::protobuf::UnknownFieldSet;
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5 };
enum SummaryField { kValue = 1 };
enum ValueField { kTag = 1, kSimpleValue = 2 };

std::string Bytes(const Message& message) {
  std::string bytes;
  return message.SerializeToString(&bytes) ? bytes : "";
}

uint32_t MaskedCrc32c(std::string_view bytes) {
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

}  // namespace

EventFile::EventFile(std::FILE* file) : file_(file) {
  Message event;
  event.AddLengthDelimited(kFileVersion, "brain.Event:2");
  Write(Bytes(event));
}

void EventFile::Add(std::string_view tag, double value) {
  Message scalar;
  scalar.AddLengthDelimited(kTag, std::string(tag));
  const double in_range = std::fabs(value) > FLT_MAX ? value * INFINITY : value;
  scalar.AddFixed32(kSimpleValue, std::bit_cast<uint32_t>(static_cast<float>(in_range)));
  Message summary;
  summary.AddLengthDelimited(kValue, Bytes(scalar));
  summary_ += Bytes(summary);
}

void EventFile::EndStep(int64_t step, double time) {
  if (summary_.empty()) return;
  Message event;
  event.AddFixed64(kWallTime, std::bit_cast<uint64_t>(time));
  event.AddVarint(kStep, step);
  event.AddLengthDelimited(kSummary, summary_);
  Write(Bytes(event));
  summary_.clear();
}

void EventFile::Write(const std::string& event) {
  static_assert(std::endian::native == std::endian::little);
  const uint64_t length = event.size();
  for (const std::string_view part :
       {std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)),
        std::string_view(event)}) {
    const uint32_t crc = MaskedCrc32c(part);
    std::fwrite(part.data(), 1, part.size(), file_);
    std::fwrite(&crc, sizeof(crc), 1, file_);
  }
}

}  // namespace gradwatch::daemon
