#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/archive/archive.h"

namespace gradwatch::daemon {
namespace {

class NodeSource final : public StoreSource {
 public:
  NodeSource(std::shared_ptr<Archive> archive, std::string folder,
             std::shared_ptr<const Object> head, bool is_over)
      : archive_(std::move(archive)),
        folder_(std::move(folder)),
        head_(std::move(head)),
        is_over_(is_over),
        entries_(head_->Entries()) {
    std::ranges::stable_sort(entries_, {}, &ObjectEntry::first);
  }

  absl::Status Ask(const Question& question, const Arguments& arguments,
                   const Visit& visit) override {
    const auto sequence = static_cast<int64_t>(arguments.sequence);
    const auto every = [&](const Row& row) { return visit(row), true; };
    if (&question == &kAskAttempts) {
      head_->ForEach(question.name, [&](const Row& row) { return every(WithWriter(row)); });
    } else if (&question == &kAskRanks && arguments.limit == 0) {
      RanksWithCatalogs(visit);
    } else if (&question == &kAskSteps) {
      Steps(sequence, std::min<uint64_t>(arguments.limit, kStepsInAnswer), visit);
    } else if (&question == &kAskHashes) {
      const int64_t last = sequence + static_cast<int64_t>(kHashedStepsInAnswer) - 1;
      for (const ObjectEntry& entry : entries_) {
        if (!entry.name.starts_with("hashes") || entry.last < sequence || entry.first > last)
          continue;
        if (const auto object = Read(entry)) object->ForEach(question.name, every, sequence, last);
      }
    } else if (&question == &kAskScalars || &question == &kAskNotes) {
      RankRows(question, sequence, visit);
    } else if (&question == &kAskSequences) {
      for (const ObjectEntry& entry : entries_) {
        for (const int64_t each : entry.records) {
          if (each >= sequence) visit(Row{{each}});
        }
      }
    } else if (&question == &kAskRecords || &question == &kAskSnapshots) {
      if (const auto object = Holding(&question == &kAskRecords, sequence)) {
        object->ForEach(question.name, every, sequence, sequence);
      }
    } else if (&question == &kAskDigests || &question == &kAskPoints) {
      Digests(&question == &kAskPoints, arguments, visit);
    } else {
      head_->ForEach(question.name, every);
    }
    return std::exchange(status_, {});
  }

 private:
  // Null if the object cannot be read. The error is reported once.
  std::shared_ptr<const Object> Read(const ObjectEntry& entry) {
    if (unreadable_.contains(entry.name)) return nullptr;
    const auto object = archive_->Read(folder_ + entry.name, entry.checksum);
    if (object.ok() && *object) return *object;
    unreadable_.insert(entry.name);
    // Not Unavailable, after which the Reader would ask nothing more, though the head is at hand.
    if (!object.ok()) {
      status_.Update(
          absl::DataLossError(absl::StrCat(entry.name, ": ", object.status().message())));
    }
    return nullptr;
  }

  std::shared_ptr<const Object> Named(std::string_view name) {
    const auto entry = std::ranges::find(entries_, name, &ObjectEntry::name);
    return entry == entries_.end() ? nullptr : Read(*entry);
  }

  std::shared_ptr<const Object> Holding(bool records, int64_t sequence) {
    if (!records) return Named("weights");
    for (const ObjectEntry& entry : entries_) {
      if (!std::ranges::binary_search(entry.records, sequence)) continue;
      if (auto object = Read(entry)) return object;
    }
    return nullptr;
  }

  // A daemon whose heads have stopped coming has gone, as far as anyone here can tell.
  Row WithWriter(Row row) const {
    const AttemptRow attempt = AttemptRow::From(row);
    if (attempt.writer == Writer::kStoring &&
        (is_over_ || WallTime() - attempt.updated > 3 * AttemptRow::kRenewedEvery)) {
      row.values.resize(AttemptRow::kWriterColumn);
      row.values.emplace_back(static_cast<int64_t>(Writer::kGone));
    }
    return row;
  }

  void RanksWithCatalogs(const Visit& visit) {
    const std::shared_ptr<const Object> tensors = Named("tensors");
    std::map<int64_t, std::string_view> catalogs;
    if (tensors) {
      tensors->ForEach(kAskRanks.name, [&](const Row& row) {
        return catalogs[row.Integer(0)] = row.Bytes(kCatalogColumn), true;
      });
    }
    head_->ForEach(kAskRanks.name, [&](Row row) {
      row.values.resize(std::max(row.values.size(), kCatalogColumn + 1));
      row.values[kCatalogColumn] = catalogs[row.Integer(0)];
      return visit(row), true;
    });
  }

  void Steps(int64_t from, uint64_t left, const Visit& visit) {
    const auto take = [&](const Row& row) {
      if (left == 0) return false;
      visit(row);
      from = row.Integer(0) + 1;
      return --left > 0;
    };
    int64_t in_head = INT64_MAX;
    head_->ForEach(kAskSteps.name, [&](const Row& row) { return in_head = row.Integer(0), false; });
    for (const ObjectEntry& entry : entries_) {
      if (left == 0 || from >= in_head) break;
      if (!entry.name.starts_with("steps") || entry.last < from) continue;
      if (const auto object = Read(entry)) object->ForEach(kAskSteps.name, take, from, in_head - 1);
    }
    head_->ForEach(kAskSteps.name, take, from);
  }

  // The rows of one object: the first that has any rows from `from` on.
  void RankRows(const Question& question, int64_t from, const Visit& visit) {
    bool found = false;
    const auto take = [&](const Row& row) { return visit(row), found = true; };
    for (const ObjectEntry& entry : entries_) {
      if (found || !entry.name.starts_with(question.name) || entry.last < from) continue;
      if (const auto object = Read(entry)) object->ForEach(question.name, take, from);
    }
  }

  void Digests(bool points, const Arguments& arguments, const Visit& visit) {
    int64_t attempt = 0;
    head_->ForEach(kAskAttempts.name,
                   [&](const Row& row) { return attempt = row.Integer(0), false; });
    std::set<int64_t> given;
    head_->ForEach(kAskAllDigests.name, [&](const Row& row) {
      const int64_t sequence = row.Integer(1);
      if (!points && row.Integer(0) == arguments.attempt) {
        visit(Row{{attempt, sequence, row.Integer(2)}});
      } else if (points && sequence >= 0 && given.size() < arguments.limit &&
                 given.insert(sequence).second) {
        visit(Row{{sequence, row.Integer(2)}});
      }
      return true;
    });
  }

  const std::shared_ptr<Archive> archive_;
  const std::string folder_;
  const std::shared_ptr<const Object> head_;
  const bool is_over_;
  std::vector<ObjectEntry> entries_;
  std::set<std::string> unreadable_;
  absl::Status status_;
};

}  // namespace

std::unique_ptr<StoreSource> SourceOf(std::shared_ptr<Archive> archive, std::string folder,
                                      std::shared_ptr<const Object> head, bool is_over) {
  return std::make_unique<NodeSource>(std::move(archive), std::move(folder), std::move(head),
                                      is_over);
}

}  // namespace gradwatch::daemon
