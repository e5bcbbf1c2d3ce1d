#include "daemon/live/heritage.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/file_lock.h"
#include "base/log.h"
#include "daemon/archive/archive.h"
#include "daemon/archive/upload.h"
#include "daemon/live/inheritance.h"

namespace gradwatch::daemon {
namespace {

namespace fs = std::filesystem;

// Reads one bucket, and writes what it has read to another.
class Copier final : public Bucket {
 public:
  Copier(std::unique_ptr<Bucket> from, std::unique_ptr<Bucket> to)
      : from_(std::move(from)), to_(std::move(to)) {}

  std::string name() const override { return from_->name(); }
  absl::Status Put(const std::string& key, std::string_view bytes) override {
    return to_->Put(key, bytes);
  }
  absl::Status Delete(const std::string& key) override { return to_->Delete(key); }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder, size_t most) override {
    return from_->List(folder, most);
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    absl::StatusOr<std::string> bytes = from_->Get(key);
    if (bytes.ok() && bytes->size() <= room_) {
      room_ -= bytes->size();
      Put(key, *bytes).IgnoreError();  // The store is on the same disk, and says if it is full.
    }
    return bytes;
  }

 private:
  const std::unique_ptr<Bucket> from_, to_;
  size_t room_ = Heritage::kMaxCopyBytes;
};

// Asks what Attempt::Begin will ask.
void ReadLine(Stores& stores, const Heritage::Heir& heir) {
  Lineage& lineage = stores.lineage();
  const std::optional<Descent> descent =
      lineage.Trace(heir.row, heir.start, heir.first, heir.offered);
  if (!descent) return;
  lineage.LineAfter(*descent);
  lineage.PastAfter(*descent);
  const std::vector<Lineage::Stretch> stretches = lineage.StretchesUpTo(*descent);
  for (const auto& [attempt, last, shift] : stretches) {
    if (last + shift < -kRelearnSteps) break;
    attempt->ForEachStep([](const StepRow&, Applied) {},
                         std::max<int64_t>(-kRelearnSteps - shift, 0), last + 2);
  }
  // Thousands of nodes start at once, so only a few fetch each tensor's baseline.
  if (stretches.empty() || !descent->goes_on || !KeepsTensors(heir.ranks, heir.row)) return;
  History& parent = *stretches.front().attempt;
  const std::vector<uint64_t> recorded = parent.RecordedSequences();
  if (!recorded.empty()) parent.Records(recorded.front());
}

void DeleteOldCopies(const fs::path& folder) {
  std::multimap<fs::file_time_type, fs::path, std::greater<>> copies;
  std::error_code error;
  for (fs::directory_iterator each(folder, error); each != fs::directory_iterator();
       each.increment(error)) {
    copies.emplace(each->last_write_time(error), each->path());
  }
  size_t count = 0;
  for (const auto& [time, path] : copies) {
    if (++count >= Heritage::kMaxCopies) fs::remove_all(path, error);
  }
}

void MakeCopy(const std::string& place, const fs::path& copy, const Heritage::Heir& heir) {
  auto bucket = Bucket::At(place);
  if (!bucket.ok() || !MakeFolder(copy.parent_path()).ok()) return;
  DeleteOldCopies(copy.parent_path());
  const std::string draft = copy.string() + ".new";
  const auto archive =
      std::make_shared<Archive>(std::make_unique<Copier>(*std::move(bucket), FolderBucket(draft)));
  const std::string owner = OwnerOrOwn(heir.row.owner);
  const auto stores =
      Stores::Open({}, archive->Find({owner, heir.row.job, heir.row.name, heir.ranks.front()}));
  if (stores.ok()) ReadLine(**stores, heir);
  const absl::Status status = stores.ok() ? (*stores)->status() : stores.status();
  if (!status.ok() && !absl::IsNotFound(status)) {
    Log(absl::StrCat("the earlier attempts of ", heir.row.job,
                     " may not all be known: ", status.message()));
  }
  std::error_code ignored;
  fs::rename(draft, copy, ignored);
}

}  // namespace

Heritage::Heritage(std::string archive, const std::string& data_folder)
    : archive_(std::move(archive)), folder_(fs::path(data_folder) / kFolder) {}

std::string Heritage::CopyOf(const AttemptRow& attempt) const {
  return absl::StrCat(folder_, "/", absl::Hex(StableHash(attempt.job + "\n" + attempt.name)));
}

std::shared_ptr<const std::atomic<bool>> Heritage::Fetch(Heir heir) {
  constexpr size_t kMaxRunning = 16;
  std::erase_if(running_, [](const auto& done) { return done->load(); });
  if (archive_.empty() || running_.size() >= kMaxRunning) return nullptr;
  const auto done = std::make_shared<std::atomic<bool>>(false);
  const std::string copy = CopyOf(heir.row);
  std::thread([done, place = archive_, copy, heir = std::move(heir)] {
    MakeCopy(place, copy, heir);
    *done = true;
  }).detach();
  return running_.emplace_back(done);
}

std::vector<Stores::Source> Heritage::SourcesFor(const AttemptRow& attempt) const {
  const std::string copy = CopyOf(attempt);
  if (std::error_code ignored; !fs::exists(copy, ignored)) return {};
  return std::make_shared<Archive>(FolderBucket(copy), /*copy=*/true)->Find({});
}

}  // namespace gradwatch::daemon
