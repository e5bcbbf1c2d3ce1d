// The scalars of a TensorBoard event file.
#include <google/protobuf/unknown_field_set.h>

#include <charconv>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/replay/event_records.h"
#include "daemon/replay/keyed_rows.h"

namespace gradwatch::daemon {
namespace {

using Field = google::protobuf::UnknownField;

constexpr uint64_t kMaxEventBytes = 256 << 20;  // A graph or a video may be large.
// A tag may hold the step too, but with only a float's digits.
constexpr char kEventStep[] = "event step";
constexpr size_t kMaxTagsInStep = 10'000;

template <class Visit>
void ForEachField(std::string_view message, Visit visit) {
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromArray(message.data(), static_cast<int>(message.size()))) return;
  for (int i = 0; i < fields.field_count(); ++i) visit(fields.field(i));
}

bool IsMessage(const Field& field, int number) {
  return field.number() == number && field.type() == Field::TYPE_LENGTH_DELIMITED;
}

template <class Float>
std::string ShortestText(Float value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof(text), value).ptr};
}

// TensorFlow 2 writes a scalar as a tensor of one element. Empty if it is any other tensor.
std::string ScalarIn(std::string_view tensor) {
  enum TensorField { kType = 1, kContent = 4, kFloats = 5, kDoubles = 6 };
  enum Type : uint64_t { kFloat = 1, kDouble = 2 };
  uint64_t type = 0;
  std::string bytes;
  ForEachField(tensor, [&](const Field& field) {
    if (field.number() == kType && field.type() == Field::TYPE_VARINT) type = field.varint();
    if (IsMessage(field, kContent) || IsMessage(field, kFloats) || IsMessage(field, kDoubles)) {
      bytes = field.length_delimited();
    }
  });
  if (type == kFloat && bytes.size() == 4) return ShortestText(NumberAt<float>(bytes, 0));
  return type == kDouble && bytes.size() == 8 ? ShortestText(NumberAt<double>(bytes, 0)) : "";
}

// Makes one entry of the events that follow one another with the same step and different tags.
class EventJoiner {
 public:
  explicit EventJoiner(KeyedRows& keyed) : keyed_(keyed) {}

  absl::Status Add(std::string_view event, uint64_t where) {
    int64_t step = 0;
    std::map<std::string, std::string> scalars;
    ForEachField(event, [&](const Field& field) {
      if (field.number() == kStep && field.type() == Field::TYPE_VARINT) {
        step = static_cast<int64_t>(field.varint());
      } else if (IsMessage(field, kSummary)) {
        ForEachField(field.length_delimited(), [&](const Field& value) {
          if (IsMessage(value, kValue)) AddScalar(value.length_delimited(), scalars);
        });
      }
    });
    if (scalars.empty()) return absl::OkStatus();
    const bool repeats = scalars_.contains(scalars.begin()->first);
    if (step != step_ || repeats || scalars_.size() > kMaxTagsInStep) GW_RETURN_IF_ERROR(Flush());
    step_ = step;
    where_ = where;
    scalars_.merge(scalars);
    return absl::OkStatus();
  }

  absl::Status Flush() {
    const auto scalars = std::exchange(scalars_, {});
    const std::string step = absl::StrCat(step_);
    std::vector<Pair> pairs = {{kEventStep, step}};
    for (const auto& [tag, value] : scalars) pairs.push_back({tag, value});
    return keyed_.Add(pairs, where_, false);
  }

 private:
  static void AddScalar(std::string_view value, std::map<std::string, std::string>& scalars) {
    std::string tag;
    std::string number;
    ForEachField(value, [&](const Field& field) {
      if (IsMessage(field, kTag)) tag = field.length_delimited();
      if (IsMessage(field, kTensorValue)) number = ScalarIn(field.length_delimited());
      if (field.number() == kSimpleValue && field.type() == Field::TYPE_FIXED32) {
        number = ShortestText(std::bit_cast<float>(field.fixed32()));
      }
    });
    if (!number.empty()) scalars.emplace(tag, number);
  }

  KeyedRows& keyed_;
  int64_t step_ = 0;
  uint64_t where_ = 0;
  std::map<std::string, std::string> scalars_;
};

}  // namespace

absl::Status ReadEvents(Source& source, const ColumnChoice& choice, RowBuilder& rows) {
  if (!RecordLength(source.head())) return absl::NotFoundError("no events");
  rows.account.format = "TensorBoard events";
  rows.unit = "event";
  ColumnChoice with_step = choice;
  if (with_step[kStepRole].empty()) with_step[kStepRole] = kEventStep;
  KeyedRows keyed(with_step, rows);
  EventJoiner events(keyed);
  std::string bytes;
  uint64_t number = 1;
  const auto refuse = [&](const char* why) {
    return absl::InvalidArgumentError(absl::StrCat("event ", number, " is ", why));
  };
  while (const std::optional<std::string_view> block = source.NextBlock()) {
    std::string_view rest = bytes.append(*block);
    while (rest.size() >= kRecordHeaderBytes) {
      const std::optional<uint64_t> length = RecordLength(rest);
      if (!length) return refuse("damaged");
      if (*length > kMaxEventBytes) return refuse("larger than 256 MiB");
      const size_t end = kRecordHeaderBytes + *length;
      if (rest.size() < end + sizeof(uint32_t)) break;
      const std::string_view event = rest.substr(kRecordHeaderBytes, *length);
      if (MaskedCrc32c(event) != NumberAt<uint32_t>(rest, end)) return refuse("damaged");
      GW_RETURN_IF_ERROR(events.Add(event, number++));
      rest.remove_prefix(end + sizeof(uint32_t));
    }
    bytes.erase(0, bytes.size() - rest.size());
  }
  rows.account.cut_off = !bytes.empty();
  GW_RETURN_IF_ERROR(events.Flush());
  return keyed.Finish();
}

}  // namespace gradwatch::daemon
