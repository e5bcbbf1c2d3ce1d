#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/replay/log_reader.h"
#include "daemon/replay/pairs.h"

namespace gradwatch::daemon {

// Makes rows of entries that name their own values. It chooses the keys by the first entries that
// have a loss or a norm, and then reads all by those.
class KeyedRows {
 public:
  KeyedRows(const ColumnChoice& choice, RowBuilder& rows) : choice_(choice), rows_(rows) {}

  absl::Status Add(const std::vector<Pair>& pairs, uint64_t where, bool incomplete);
  absl::Status Finish() { return chosen_ ? absl::OkStatus() : Choose(); }

 private:
  struct Held {
    std::vector<std::pair<std::string, std::string>> pairs;
    uint64_t where;
    bool incomplete;

    Held(const std::vector<Pair>& from, uint64_t where, bool incomplete);
    std::vector<Pair> Pairs() const;
  };
  struct Key {
    std::array<int, kRoles> fits{};  // For the user's choice, or else by its name.
    bool measures = false;           // It may be a loss or a norm.
    size_t count = 0;                // Of the entries that have it, until the keys are chosen.
  };

  Key& KeyOf(std::string_view name);
  bool Has(const Held& entry, size_t role);
  absl::Status Choose();
  absl::StatusOr<ColumnChoice> ChooseBy(const std::vector<const Held*>& entries) const;
  absl::Status Emit(const std::vector<Pair>& pairs, uint64_t where, bool incomplete);
  absl::Status TryOtherKeys(const std::vector<Pair>& pairs, uint64_t where, bool incomplete);

  const ColumnChoice& choice_;
  RowBuilder& rows_;
  std::map<std::string, Key, std::less<>> known_;
  bool chosen_ = false;
  ColumnChoice keys_;
  std::vector<Held> held_;
  size_t held_bytes_ = 0;
  // An entry with other names for the step and the loss. With one more, a new stage has begun.
  std::optional<std::pair<Held, ColumnChoice>> stranger_;
};

}  // namespace gradwatch::daemon
