#include "daemon/cli/event_file.h"

#include <google/protobuf/unknown_field_set.h>

#include <bit>
#include <cfloat>
#include <cmath>

#include "daemon/replay/event_records.h"

namespace gradwatch::daemon {
namespace {

using Fields = google::protobuf::UnknownFieldSet;

std::string Bytes(const Fields& message) {
  std::string bytes;
  return message.SerializeToString(&bytes) ? bytes : "";
}

}  // namespace

EventFile::EventFile(std::FILE* file) : file_(file) {
  Fields event;
  event.AddLengthDelimited(kFileVersion, "brain.Event:2");
  Write(Bytes(event));
}

void EventFile::Add(std::string_view tag, double value) {
  Fields scalar;
  scalar.AddLengthDelimited(kTag, std::string(tag));
  const double in_range = std::fabs(value) > FLT_MAX ? value * INFINITY : value;
  scalar.AddFixed32(kSimpleValue, std::bit_cast<uint32_t>(static_cast<float>(in_range)));
  Fields summary;
  summary.AddLengthDelimited(kValue, Bytes(scalar));
  summary_ += Bytes(summary);
}

void EventFile::EndStep(int64_t step, double time) {
  if (summary_.empty()) return;
  Fields event;
  event.AddFixed64(kWallTime, std::bit_cast<uint64_t>(time));
  event.AddVarint(kStep, step);
  event.AddLengthDelimited(kSummary, summary_);
  Write(Bytes(event));
  summary_.clear();
}

void EventFile::Write(const std::string& event) {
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
