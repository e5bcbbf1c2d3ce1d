#include "daemon/store/inspection.h"

#include <filesystem>

namespace gradwatch::daemon {
namespace {

// Whether the checkpoint would be visible from here. This machine, or this container, may not have
// the file system that the checkpoint is on.
bool WouldBeSeen(const Checkpoint& checkpoint) {
  std::error_code ignored;
  return checkpoint.file_system == 0 || checkpoint.file_system == FileSystemOf(checkpoint.path) ||
         std::filesystem::exists(std::filesystem::path(checkpoint.path).parent_path(), ignored);
}

}  // namespace

Condition Inspection::operator()(const Checkpoint& checkpoint) {
  if (checkpoint.is_url()) return Condition::kUnchecked;
  const bool writing = checkpoint.state == Checkpoint::State::kWriting;
  const absl::StatusOr<Listing> all = Listing::Of(checkpoint.path);
  if (absl::IsNotFound(all.status()) && WouldBeSeen(checkpoint)) return Condition::kMissing;
  if (!all.ok()) {
    const bool too_many = absl::IsResourceExhausted(all.status());
    return writing && !too_many ? Condition::kNeverSealed : Condition::kUnchecked;
  }
  if (checkpoint.state != Checkpoint::State::kSealed) {
    if (!all->LooksComplete()) return Condition::kUnfinished;
    return writing ? Condition::kNeverSealed : Condition::kUnchecked;
  }
  const Listing files = all->Within(checkpoint.seal);
  if (files.bytes() != checkpoint.bytes) return Condition::kChanged;
  auto known = seals_.find(checkpoint.path);
  if (known == seals_.end() || known->second.first != files) {
    const absl::StatusOr<Seal> seal = files.MakeSeal();
    if (!seal.ok()) return Condition::kUnchecked;
    if (seals_.size() == kMaxRemembered) seals_.clear();
    known = seals_.insert_or_assign(checkpoint.path, std::pair(files, *seal)).first;
  }
  return known->second.second == checkpoint.seal ? Condition::kIntact : Condition::kChanged;
}

}  // namespace gradwatch::daemon
