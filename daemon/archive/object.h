// An archive's object: tables of a store's rows. proto/gradwatch/v1/archive.proto has the format.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/store/row.h"

namespace gradwatch::v1 {
class ArchiveObject;
}

namespace gradwatch::daemon {

inline constexpr int kArchiveVersion = 1;

// A row of a head's table "objects": one of the node's other objects.
struct ObjectEntry {
  std::string name;
  int64_t checksum = 0;
  int64_t first = 0;  // The sequences that it may have.
  int64_t last = 0;
  std::vector<int64_t> records;  // Those whose records it has, rising.
};

class ObjectWriter {
 public:
  void Add(std::string_view table, int64_t sequence, const Row& row);
  void Add(const ObjectEntry& entry);

  size_t bytes() const { return body_.size(); }
  int64_t checksum() const;
  std::string Whole() const;

 private:
  std::string body_;
};

class Object {
 public:
  // DataLoss if it is damaged or cut short, and FailedPrecondition if it is of a newer format.
  static absl::StatusOr<std::shared_ptr<const Object>> Parse(const std::string& bytes);

  Object();
  ~Object();

  // The table's rows whose sequences lie in a range, for as long as `visit` returns true.
  void ForEach(std::string_view table, const std::function<bool(const Row&)>& visit,
               int64_t first = INT64_MIN, int64_t last = INT64_MAX) const;

  std::vector<ObjectEntry> Entries() const;
  size_t bytes() const { return bytes_; }

 private:
  std::unique_ptr<v1::ArchiveObject> message_;
  size_t bytes_ = 0;
};

}  // namespace gradwatch::daemon
