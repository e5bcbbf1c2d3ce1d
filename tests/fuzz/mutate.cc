#include "tests/fuzz/mutate.h"

#include <array>
#include <limits>

#include "gradwatch/v1/ingest.pb.h"
#include "tests/fuzz/frames.h"

namespace gradwatch::testing {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// Beside a power of two, or the negative of one.
uint64_t Integer(std::mt19937& random) {
  constexpr std::array kShifts = {0, 1, 2, 3, 8, 16, 20, 31, 32, 53, 62, 63};
  const uint64_t value = (uint64_t{1} << kShifts[random() % kShifts.size()]) - random() % 2;
  return random() % 4 == 0 ? -value : value;
}

template <typename T>
T Real(std::mt19937& random) {
  using Limits = std::numeric_limits<T>;
  constexpr std::array<T, 7> kValues = {
      0, 1, 1e19, Limits::denorm_min(), Limits::max(), Limits::infinity(), Limits::quiet_NaN()};
  const T value = kValues[random() % kValues.size()];
  return random() % 4 == 0 ? -value : value;
}

std::string Text(std::mt19937& random) {
  constexpr std::array kTexts = {"", ".", "a..b", "blocks.99999999999999999999", "\xff\n\"\\</"};
  return random() % 8 == 0 ? std::string(512, '\1') : kTexts[random() % kTexts.size()];
}

void Mutate(Message& message, std::mt19937& random) {
  const Reflection& fields = *message.GetReflection();
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const FieldDescriptor* field =
      message.GetDescriptor()->field(below(message.GetDescriptor()->field_count()));
  if (below(16) == 0) return fields.ClearField(&message, field);
  if (field->is_repeated() && fields.FieldSize(message, field) == 0) return;
  const int at = field->is_repeated() ? below(fields.FieldSize(message, field)) : -1;
  const auto set = [&](auto single, auto repeated, auto value) {
    at < 0 ? (fields.*single)(&message, field, value)
           : (fields.*repeated)(&message, field, at, value);
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return set(&Reflection::SetInt32, &Reflection::SetRepeatedInt32,
                 static_cast<int32_t>(Integer(random)));
    case FieldDescriptor::CPPTYPE_UINT32:
      return set(&Reflection::SetUInt32, &Reflection::SetRepeatedUInt32,
                 static_cast<uint32_t>(Integer(random)));
    case FieldDescriptor::CPPTYPE_INT64:
      return set(&Reflection::SetInt64, &Reflection::SetRepeatedInt64,
                 static_cast<int64_t>(Integer(random)));
    case FieldDescriptor::CPPTYPE_UINT64:
      return set(&Reflection::SetUInt64, &Reflection::SetRepeatedUInt64, Integer(random));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return set(&Reflection::SetFloat, &Reflection::SetRepeatedFloat, Real<float>(random));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return set(&Reflection::SetDouble, &Reflection::SetRepeatedDouble, Real<double>(random));
    case FieldDescriptor::CPPTYPE_BOOL:
      return set(&Reflection::SetBool, &Reflection::SetRepeatedBool, below(2) == 0);
    case FieldDescriptor::CPPTYPE_ENUM:
      return set(&Reflection::SetEnumValue, &Reflection::SetRepeatedEnumValue, below(14) - 1);
    case FieldDescriptor::CPPTYPE_STRING:
      return at < 0 ? fields.SetString(&message, field, Text(random))
                    : fields.SetRepeatedString(&message, field, at, Text(random));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return Mutate(at < 0 ? *fields.MutableMessage(&message, field)
                           : *fields.MutableRepeatedMessage(&message, field, at),
                    random);
  }
}

}  // namespace

std::string MutateField(std::string_view recording, std::mt19937& random) {
  std::vector<Frame> frames = SplitFrames(recording);
  if (frames.empty()) return {};
  std::string& bytes = frames[random() % frames.size()].batch;
  v1::Batch batch;
  if (!batch.ParseFromString(bytes)) batch.Clear();
  if (batch.steps().empty() || random() % 4 == 0) {
    Mutate(batch, random);
  } else {
    std::string& encoded = *batch.mutable_steps(static_cast<int>(random() % batch.steps_size()));
    v1::Step step;
    if (!step.ParseFromString(encoded)) step.Clear();
    Mutate(step, random);
    encoded = step.SerializeAsString();
  }
  bytes = batch.SerializeAsString();
  return JoinFrames(frames);
}

}  // namespace gradwatch::testing
