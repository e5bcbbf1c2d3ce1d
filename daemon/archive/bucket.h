#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwatch::daemon {

// Where an archive lies: a folder, or a prefix in an S3 bucket. A key is a path of names, from
// keys.h. One thread at a time uses a Bucket, and any call may wait for a file system that hangs.
class Bucket {
 public:
  static constexpr size_t kMaxObjectBytes = size_t{256} << 20;
  static constexpr size_t kMaxListed = 100'000;

  // `place` is a folder, or s3://BUCKET/PREFIX. Only its form is checked here.
  static absl::StatusOr<std::unique_ptr<Bucket>> At(const std::string& place);

  virtual ~Bucket() = default;

  // A place that means the same from any folder, and has no secret in it.
  virtual std::string name() const = 0;

  // A reader finds all of the new object, or all of the one before it.
  virtual absl::Status Put(const std::string& key, std::string_view bytes) = 0;

  // NotFound if there is none.
  virtual absl::StatusOr<std::string> Get(const std::string& key) = 0;

  // The first names under `folder`, in order. There are none in a folder that was never written to.
  // Those that begin with a dot are left out.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder, size_t most) = 0;

  virtual absl::Status Delete(const std::string& key) = 0;
};

std::unique_ptr<Bucket> FolderBucket(const std::string& folder);
absl::StatusOr<std::unique_ptr<Bucket>> S3Bucket(const std::string& bucket_and_prefix);

}  // namespace gradwatch::daemon
