#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/clock.h"
#include "daemon/archive/bucket.h"
#include "daemon/archive/head.h"

namespace gradwatch::daemon {

// Whether a node archives its tensors' history: the first and the last do, or all if they are few.
bool KeepsTensors(const std::vector<uint32_t>& ranks, const AttemptRow& attempt);

// Copies one attempt from a node's store to the archive, and each time only what has changed.
class Upload {
 public:
  static constexpr uint64_t kStepsInObject = 16384;
  static constexpr uint64_t kHashesInObject = 4096;
  static constexpr uint64_t kUserValuesInObject = 512;
  static constexpr size_t kReadingsOfWeights = 8;
  static constexpr size_t kHistoryBytes = size_t{24} << 20;
  static constexpr size_t kCriticalFlightBytes = size_t{16} << 20;
  static constexpr size_t kWarningFlightBytes = size_t{8} << 20;
  static constexpr size_t kFlightsOfSeverity = 4;  // The latest stay.

  // `is_new` says that no earlier daemon has archived any part of the attempt.
  Upload(std::string job, std::string attempt, bool is_new)
      : job_(std::move(job)), attempt_(std::move(attempt)), knows_its_objects_(is_new) {}

  // `reported` are the ids of the incidents that this node speaks for. NotFound if the store lacks
  // the attempt. After any other error, the next call does what this one has not.
  absl::Status Write(StoreSource& store, Bucket& bucket, Head::State state,
                     const std::set<std::string>& reported);

 private:
  // The rows of one question, in objects of `size` sequences. The last of them grows.
  struct Series {
    const Question& question;
    uint64_t size;
    uint64_t next = 0;  // The sequences before it are in the archive, or in `tail`.
    uint64_t first = 0;
    ObjectWriter tail = {};
    bool unwritten = false;
  };

  struct Writing {
    StoreSource& store;
    Bucket& bucket;
    const Head& head;
    std::string folder;  // The attempt's.
  };

  absl::Status FindOwnObjects(const Writing& to);
  absl::Status Put(const Writing& to, ObjectEntry entry, const ObjectWriter& object);
  absl::Status PutHead(const Writing& to);
  absl::Status PutAlias(const Writing& to);
  absl::Status Extend(const Writing& to, Series& series);
  absl::Status PutWeights(const Writing& to);

  // These are in upload_tensors.cc.
  absl::Status PutTensors(const Writing& to, bool is_last, const std::set<std::string>& reported);
  absl::Status PutFlight(const Writing& to, const Incident& incident,
                         const std::vector<int64_t>& recorded, bool is_last);
  absl::Status PutHistory(const Writing& to, const std::vector<int64_t>& recorded);
  absl::Status PutRecords(const Writing& to, ObjectEntry entry, const std::vector<int64_t>& wanted,
                          size_t most_bytes);

  const std::string job_, attempt_;
  bool knows_its_objects_;
  bool has_alias_ = false;
  std::map<std::string, ObjectEntry> objects_;  // By name.
  bool objects_changed_ = false;                // Since the last head.
  int64_t serial_ = 0;
  std::vector<std::string> outdated_;  // Keys to delete after the next head.
  Series steps_{kAskSteps, kStepsInObject};
  Series hashes_{kAskHashes, kHashesInObject};
  Series scalars_{kAskScalars, kUserValuesInObject};
  Series notes_{kAskNotes, kUserValuesInObject};
  std::vector<int64_t> weights_of_;  // The points in the object "weights".
  Seconds history_due_ = 0;
};

}  // namespace gradwatch::daemon
