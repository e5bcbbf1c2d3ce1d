#include "daemon/archive/object.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "daemon/store/record_file.h"
#include "gradwatch/v1/archive.pb.h"

namespace gradwatch::daemon {
namespace {

constexpr std::string_view kMagic = "gradwatch archive ";
constexpr char kEntries[] = "objects";
constexpr size_t kFirstRecordColumn = 4;

std::string FirstLineFor(std::string_view body) {
  return absl::StrFormat("%s%d %016x\n", std::string(kMagic), kArchiveVersion,
                         static_cast<uint64_t>(Checksum(body)));
}

}  // namespace

void ObjectWriter::Add(std::string_view table, int64_t sequence, const Row& row) {
  v1::ArchiveObject message;
  v1::ArchiveTable& one = *message.add_tables();
  one.set_name(std::string(table));
  v1::ArchiveRow& out = *one.add_rows();
  out.set_sequence(sequence);
  for (const Row::Value& value : row.values) {
    v1::ArchiveValue& cell = *out.add_values();
    if (const auto* integer = std::get_if<int64_t>(&value)) cell.set_integer(*integer);
    if (const auto* real = std::get_if<double>(&value)) cell.set_real(*real);
    if (const auto* text = std::get_if<std::string_view>(&value)) {
      cell.set_text(text->data(), text->size());
    }
  }
  message.AppendToString(&body_);  // Messages that are joined read as one.
}

void ObjectWriter::Add(const ObjectEntry& entry) {
  Row row{{entry.name, entry.checksum, entry.first, entry.last}};
  row.values.insert(row.values.end(), entry.records.begin(), entry.records.end());
  Add(kEntries, 0, row);
}

int64_t ObjectWriter::checksum() const { return Checksum(body_); }

std::string ObjectWriter::Whole() const { return FirstLineFor(body_) + body_; }

Object::Object() : message_(std::make_unique<v1::ArchiveObject>()) {}
Object::~Object() = default;

absl::StatusOr<std::shared_ptr<const Object>> Object::Parse(const std::string& bytes) {
  constexpr size_t kMaxLineBytes = 64;
  const std::string line = bytes.substr(0, bytes.substr(0, kMaxLineBytes).find('\n') + 1);
  const std::vector<std::string> words = absl::StrSplit(line, absl::ByAnyChar(" \n"));
  if (int version = 0; line.starts_with(kMagic) && absl::SimpleAtoi(words[2], &version) &&
                       version > kArchiveVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("it has archive format ", version,
                     ", from a newer gradwatch; this one reads up to ", kArchiveVersion));
  }
  const std::string_view body = std::string_view(bytes).substr(line.size());
  auto object = std::make_shared<Object>();
  object->bytes_ = bytes.size();
  if (line != FirstLineFor(body) ||
      !object->message_->ParseFromArray(body.data(), static_cast<int>(body.size()))) {
    return absl::DataLossError("it is damaged, or was cut short");
  }
  return object;
}

void Object::ForEach(std::string_view table, const std::function<bool(const Row&)>& visit,
                     int64_t first, int64_t last) const {
  Row row;
  for (const v1::ArchiveTable& each : message_->tables()) {
    if (each.name() != table) continue;
    for (const v1::ArchiveRow& in : each.rows()) {
      if (in.sequence() < first || in.sequence() > last) continue;
      row.values.clear();
      for (const v1::ArchiveValue& cell : in.values()) {
        Row::Value& value = row.values.emplace_back();
        if (cell.has_integer()) value = cell.integer();
        if (cell.has_real()) value = cell.real();
        if (cell.has_text()) value = std::string_view(cell.text());
      }
      if (!visit(row)) return;
    }
  }
}

std::vector<ObjectEntry> Object::Entries() const {
  std::vector<ObjectEntry> entries;
  ForEach(kEntries, [&](const Row& row) {
    ObjectEntry entry{row.Text(0), row.Integer(1), row.Integer(2), row.Integer(3)};
    for (size_t column = kFirstRecordColumn; column < row.values.size(); ++column) {
      entry.records.push_back(row.Integer(column));
    }
    if (entry.name.find('/') == std::string::npos) entries.push_back(std::move(entry));
    return true;
  });
  return entries;
}

}  // namespace gradwatch::daemon
