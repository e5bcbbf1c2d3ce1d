#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/archive/bucket.h"
#include "daemon/archive/object.h"
#include "daemon/store/stores.h"

namespace gradwatch::daemon {

// Reads an archive. Of a job's nodes it reads a few, however many there are. It remembers the
// objects that it has read. One thread at a time uses it, and the sources that it gives.
class Archive : public std::enable_shared_from_this<Archive> {
 public:
  static constexpr size_t kMaxAttemptsOfJob = 1000;
  static constexpr size_t kMaxAttemptsOfMany = 64;  // With no job chosen. They are the latest.
  static constexpr size_t kMaxNodesRead = 16;       // Of one attempt.
  static constexpr size_t kMaxRememberedBytes = size_t{384} << 20;

  struct Query {
    std::string owner;    // Empty for all.
    std::string job;      // Empty for all.
    std::string attempt;  // It is read as closely as the latest attempts are.
    // Set by the daemon of a new attempt; that attempt is left out. The query also reads jobs whose
    // names differ only in their last number, and the node that had this rank.
    std::optional<uint32_t> for_rank = {};
    // The job is about to start again, so what has not been seen to end has gone unheard.
    bool is_over = false;
  };

  // A `copy` has only some of the objects that its heads list.
  explicit Archive(std::unique_ptr<Bucket> bucket, bool copy = false)
      : bucket_(std::move(bucket)), is_copy_(copy) {}

  // A source for each node that is read, with the attempts that those descend from. What cannot be
  // read is a source that says why. If there is nothing, one source says NotFound.
  std::vector<Stores::Source> Find(const Query& query);

  // `version` tells an object from those that had its key before. Null if a copy lacks it.
  absl::StatusOr<std::shared_ptr<const Object>> Read(const std::string& key, int64_t version = 0);

  // Writes an object among the owner's, and deletes it again.
  absl::Status TryWriting(const std::string& owner);

  Bucket& bucket() { return *bucket_; }

 private:
  using Version = std::pair<std::string, int64_t>;

  const std::unique_ptr<Bucket> bucket_;
  const bool is_copy_;
  std::map<Version, std::shared_ptr<const Object>> remembered_;
  std::deque<Version> oldest_first_;
  size_t remembered_bytes_ = 0;
};

// Answers a store's questions for one node of one attempt. Its objects lie under `folder`.
std::unique_ptr<StoreSource> SourceOf(std::shared_ptr<Archive> archive, std::string folder,
                                      std::shared_ptr<const Object> head, bool is_over);

}  // namespace gradwatch::daemon
