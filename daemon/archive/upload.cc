#include "daemon/archive/upload.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace gradwatch::daemon {

bool KeepsTensors(const std::vector<uint32_t>& ranks, const AttemptRow& attempt) {
  constexpr uint64_t kFewNodes = 4;
  return attempt.world_size <= kFewNodes * attempt.local_ranks ||
         std::ranges::count(ranks, 0) > 0 || std::ranges::count(ranks, attempt.world_size - 1) > 0;
}

absl::Status Upload::Write(StoreSource& store, Bucket& bucket, Head::State state,
                           const std::set<std::string>& reported) {
  const absl::StatusOr<Head> head = Head::Read(store, job_, attempt_, state);
  if (!head.ok()) return head.status();
  const Writing to{store, bucket, *head, FolderOf(head->row)};
  absl::Status status;
  // A head is worth writing without the rest, which may not fit, unless nothing can be written.
  const auto then = [&](bool wanted, auto write) {
    if (wanted && !absl::IsUnavailable(status)) status.Update(write());
  };
  status = FindOwnObjects(to);
  if (status.ok()) {
    const bool keeps = KeepsTensors(head->name.ranks, head->row);
    const bool is_first = std::ranges::count(head->name.ranks, 0) > 0;
    then(is_first, [&] { return PutAlias(to); });
    then(is_first, [&] { return Extend(to, steps_); });
    then(keeps, [&] { return PutWeights(to); });
    then(true, [&] { return PutHead(to); });
    then(keeps, [&] { return Extend(to, hashes_); });
    then(keeps, [&] { return Extend(to, scalars_); });
    then(keeps, [&] { return Extend(to, notes_); });
    const bool is_last = state != Head::State::kRunning || head->row.ended();
    then(true, [&] { return PutTensors(to, is_last, reported); });
    then(objects_changed_, [&] { return PutHead(to); });
  }
  return absl::IsNotFound(status) ? absl::UnavailableError(status.message()) : status;
}

// An earlier daemon's head lists this node's objects, and this daemon's head must replace it.
absl::Status Upload::FindOwnObjects(const Writing& to) {
  if (knows_its_objects_) return absl::OkStatus();
  const auto names = to.bucket.List(to.folder + "/heads", Bucket::kMaxListed);
  if (!names.ok()) return names.status();
  std::string latest;
  outdated_.clear();
  for (const std::string& name : *names) {
    const std::optional<HeadName> head = HeadName::Parse(name);
    if (!head || head->node != to.head.name.node) continue;
    outdated_.push_back(absl::StrCat(to.folder, "/heads/", name));
    if (head->serial >= serial_) latest = outdated_.back();
    serial_ = std::max(serial_, head->serial);
  }
  if (!latest.empty()) {
    const absl::StatusOr<std::string> bytes = to.bucket.Get(latest);
    if (!bytes.ok()) return bytes.status();
    const auto head = Object::Parse(*bytes);
    for (const ObjectEntry& entry : head.ok() ? (*head)->Entries() : std::vector<ObjectEntry>()) {
      objects_[entry.name] = entry;
      for (Series* series : {&steps_, &hashes_, &scalars_, &notes_}) {
        if (!entry.name.starts_with(series->question.name)) continue;
        series->next = series->first = std::max<uint64_t>(series->next, entry.first);
      }
    }
  }
  knows_its_objects_ = true;
  return absl::OkStatus();
}

absl::Status Upload::Put(const Writing& to, ObjectEntry entry, const ObjectWriter& object) {
  entry.checksum = object.checksum();
  const auto known = objects_.find(entry.name);
  if (known == objects_.end() || known->second.checksum != entry.checksum) {
    GW_RETURN_IF_ERROR(to.bucket.Put(
        absl::StrCat(to.folder, "/nodes/", to.head.name.node, "/", entry.name), object.Whole()));
    objects_changed_ = true;
  }
  objects_[entry.name] = entry;
  return absl::OkStatus();
}

absl::Status Upload::PutHead(const Writing& to) {
  constexpr size_t kMaxOutdated = 64;
  ObjectWriter object = to.head.object;
  for (const auto& [name, entry] : objects_) object.Add(entry);
  HeadName name = to.head.name;
  name.serial = ++serial_;
  name.has_tensors = objects_.contains("tensors") ? 1 : 0;
  const std::string key = absl::StrCat(to.folder, "/heads/", name.Text());
  GW_RETURN_IF_ERROR(to.bucket.Put(key, object.Whole()));
  objects_changed_ = false;
  // Readers take the latest, so an archive that lets nothing be deleted only grows.
  while (!outdated_.empty() &&
         (to.bucket.Delete(outdated_.back()).ok() || outdated_.size() > kMaxOutdated)) {
    outdated_.pop_back();
  }
  outdated_.push_back(key);
  return absl::OkStatus();
}

absl::Status Upload::PutAlias(const Writing& to) {
  const std::string launch = to.head.start ? to.head.start->launch : "";
  if (has_alias_ || launch.empty() || launch == job_) return absl::OkStatus();
  GW_RETURN_IF_ERROR(
      to.bucket.Put(absl::StrCat(to.folder.substr(0, to.folder.find('/')), "/", KeyPart(launch),
                                 "/", std::string(kAliasPrefix), KeyPart(job_)),
                    ""));
  has_alias_ = true;
  return absl::OkStatus();
}

absl::Status Upload::Extend(const Writing& to, Series& series) {
  const AttemptRow& row = to.head.row;
  const std::string name(series.question.name);
  for (;;) {
    if (series.unwritten) {
      GW_RETURN_IF_ERROR(
          Put(to,
              {absl::StrCat(name, "-", series.first / series.size), 0,
               static_cast<int64_t>(series.first), static_cast<int64_t>(series.next) - 1},
              series.tail));
      series.unwritten = false;
    }
    // Sequences may leap, and a job may give scalars only now and then.
    const bool has_all_steps = &series == &steps_ || &series == &hashes_;
    uint64_t from = row.next_sequence;
    GW_RETURN_IF_ERROR(
        to.store.Ask(has_all_steps ? kAskSteps : series.question, {row.id, series.next, 1},
                     [&](const Row& step) { from = std::min<uint64_t>(from, step.Integer(0)); }));
    if (from >= row.next_sequence) return absl::OkStatus();
    if (from >= series.first + series.size) {
      series.first = from - from % series.size;
      series.tail = {};
    }
    const uint64_t end = std::min(row.next_sequence, series.first + series.size);
    for (series.next = from; series.next < end;) {
      std::optional<uint64_t> last;
      GW_RETURN_IF_ERROR(to.store.Ask(
          series.question, {row.id, series.next, end - series.next}, [&](const Row& each) {
            last = std::max<uint64_t>(each.Integer(0), last.value_or(0));
            if (std::cmp_less(each.Integer(0), end)) series.tail.Add(name, each.Integer(0), each);
          }));
      series.next = std::min(end, last ? *last + 1 : series.next + kHashedStepsInAnswer);
    }
    series.unwritten = true;
  }
}

absl::Status Upload::PutWeights(const Writing& to) {
  std::vector<int64_t> readings = to.head.points;
  readings.resize(std::min(readings.size(), 2 * kReadingsOfWeights));
  readings.push_back(-1);
  // The ranks of a node give their readings one by one.
  const bool is_fresh = readings.front() + static_cast<int64_t>(Head::kSteps) >
                        static_cast<int64_t>(to.head.row.next_sequence);
  if (!to.head.start || (readings == weights_of_ && !is_fresh)) return absl::OkStatus();
  std::set<int64_t> points(readings.begin(), readings.end());
  ObjectWriter object;
  for (const int64_t sequence : points) {
    GW_RETURN_IF_ERROR(
        to.store.Ask(kAskSnapshots, {to.head.row.id, static_cast<uint64_t>(sequence)},
                     [&](const Row& row) { object.Add(kAskSnapshots.name, sequence, row); }));
  }
  if (object.bytes() > 0) GW_RETURN_IF_ERROR(Put(to, {"weights"}, object));
  weights_of_ = readings;
  return absl::OkStatus();
}

}  // namespace gradwatch::daemon
