#include "daemon/live/saves.h"

#include <algorithm>
#include <filesystem>

#include "base/file_lock.h"
#include "proto/codec.h"
#include "proto/unheard_file.h"

namespace gradwatch::daemon {
namespace {

// Steps whose checkpoints some rank may still declare, and readings that wait for a full disk.
constexpr size_t kMaxOpenSteps = 64;

}  // namespace

void Saves::Restore(std::vector<Checkpoint> checkpoints, int64_t first_step) {
  for (Checkpoint& each : checkpoints) {
    if (!each.moved_from.empty()) continue;
    if (!each.sequence) each.sequence = each.step - first_step;
    each.reading.clear();
    link_->Add(each).declarers += each.declarers;
  }
}

void Saves::Add(const Rank& rank, Checkpoint checkpoint, int64_t safe) {
  const Point at{*checkpoint.sequence, checkpoint.step};
  Declared& declared = declared_[at.sequence];
  // The next vote reads the weights too, so a reading that cannot be used is no loss.
  if (const auto reading = DecodeStep(std::exchange(checkpoint.reading, {}), rank.catalog.size());
      reading.ok() && !reading->weights.empty()) {
    declared.readings[rank.number] = Snapshot::Of(rank, *reading);
    std::vector<Snapshot> parts;
    for (const auto& [number, part] : declared.readings) parts.push_back(part);
    Keep(at, /*at_save=*/true, Snapshot::Join(parts));
    if (parts.size() >= attempt_.local_ranks) declared.readings.clear();
  }
  daemon::Save& save = link_->Add(checkpoint);
  std::set<uint32_t>& ranks = declared.ranks[save.path];
  ranks.insert(rank.number);
  save.declarers = std::max<uint32_t>(save.declarers, ranks.size());
  // One file has one writer.
  if (rank.number == 0 && checkpoint.seal.IsOfOneFile()) save.declarers = attempt_.world_size;
  changed_.emplace(at.sequence, save.path);
  if (declared.ranks.size() > kMaxOpenSteps) declared.ranks.erase(declared.ranks.begin());
  if (declared_.size() > kMaxOpenSteps) declared_.erase(declared_.begin());
  if (link_->saves.size() > kMaxCheckpoints) Evict(safe);
}

void Saves::Evict(int64_t safe) {
  std::vector<daemon::Save>& saves = link_->saves;
  auto oldest = std::ranges::upper_bound(saves, safe, {}, &daemon::Save::sequence);
  if (saves.end() - oldest < static_cast<ptrdiff_t>(kMaxCheckpoints / 2)) oldest = saves.begin();
  changed_.erase({*oldest->sequence, oldest->path});
  if (evicted_.size() < kMaxCheckpoints) evicted_.push_back(*oldest);
  saves.erase(oldest);
}

void Saves::Add(Point at, Snapshot snapshot) { Keep(at, /*at_save=*/false, std::move(snapshot)); }

void Saves::Keep(Point at, bool at_save, Snapshot snapshot) {
  if (snapshot.tensors.empty()) return;
  const uint64_t digest = snapshot.Digest();
  readings_[{at.sequence, at_save}] = {at, at_save, digest, std::move(snapshot)};
  if (readings_.size() > 8 * kMaxOpenSteps) readings_.erase(readings_.begin());
}

void Saves::Save(Store& store) {
  const std::vector<daemon::Save>& saves = link_->saves;
  const auto of_step = [&](int64_t sequence) {
    return std::span(std::ranges::lower_bound(saves, sequence, {}, &daemon::Save::sequence),
                     std::ranges::upper_bound(saves, sequence, {}, &daemon::Save::sequence));
  };
  for (const auto& [sequence, path] : changed_) {
    for (const daemon::Save& each : of_step(sequence)) {
      if (each.path == path) store.Put(attempt_.id, each);
    }
  }
  for (auto& [place, reading] : readings_) {
    if (reading.digest == first_digest_) reading.digest = 0;
    store.Put(attempt_.id, reading);
  }
  for (const Checkpoint& each : evicted_) {
    store.Delete(attempt_.id, each, !of_step(*each.sequence).empty());
  }
}

void Saves::OnCommit(bool stored, const Store& store) {
  // An empty file needs no room on the disk, and tells the commands that checkpoints are missing.
  const bool lost = !stored && !changed_.empty() && attempt_.id != 0;
  if (lost != marked_lost_ && (lost || stored)) {
    marked_lost_ = lost;
    const std::string file = UnheardFile(store.folder(), attempt_.id);
    std::error_code ignored;
    if (lost) MakePrivateFile(file);
    if (!lost && std::filesystem::is_empty(file, ignored)) std::filesystem::remove(file, ignored);
  }
  if (!stored) return;
  changed_.clear();
  evicted_.clear();
  readings_.clear();
}

}  // namespace gradwatch::daemon
