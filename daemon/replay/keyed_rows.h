#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "daemon/replay/key_choice.h"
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
  struct Key {
    std::array<int, kRoles> fits{};  // For the user's choice, or else by its name.
    bool measures = false;           // It may be a loss or a norm.
    size_t count = 0;                // Of the entries that have it, until the keys are chosen.
  };

  Key& KeyOf(std::string_view name);
  const std::vector<Pair>& WithEpoch(const std::vector<Pair>& pairs);
  absl::Status Choose();
  ColumnChoice OwnKeys(const std::vector<Pair>& pairs, RowBuilder::Cells& values);
  absl::Status Emit(const std::vector<Pair>& pairs, uint64_t where, bool incomplete);
  absl::Status ChangeKeys(const std::vector<Pair>& pairs, uint64_t where, bool incomplete);

  const ColumnChoice& choice_;
  RowBuilder& rows_;
  std::map<std::string, Key, std::less<>> known_;
  std::string epoch_;  // The last epoch that any entry named.
  std::vector<Pair> with_epoch_;
  bool chosen_ = false;
  ColumnChoice keys_;
  std::vector<KeptEntry> sample_;
  size_t sample_bytes_ = 0;
  size_t training_entries_ = 0;  // In the sample.
  bool has_evaluations_ = false;
  std::set<std::string> other_names_;  // Of the losses that were left out since the last row.
  // An entry with other names for the step and the loss. A second such entry begins a new stage.
  std::optional<std::pair<KeptEntry, ColumnChoice>> stranger_;
};

}  // namespace gradwatch::daemon
