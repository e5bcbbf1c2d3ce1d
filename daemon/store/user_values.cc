#include "daemon/store/user_values.h"

#include <algorithm>

#include "base/mean.h"
#include "proto/codec.h"

namespace gradwatch::daemon {

void UserValues::Advance(Cursor& cursor, int64_t first, int64_t last) {
  cursor.rows.erase(cursor.rows.begin(), cursor.rows.lower_bound(first));
  cursor.read_to.resize(history_.parts_.size(), -1);
  for (size_t i = 0; i < cursor.read_to.size(); ++i) {
    const History::Part& part = history_.parts_[i];
    for (int64_t& read_to = cursor.read_to[i]; read_to < last;) {
      const int64_t from = std::max(read_to + 1, first);
      read_to = part.reader->LoadRows(cursor.question, part.row.id, from, cursor.rows)
                    .value_or(INT64_MAX);
    }
  }
}

std::map<uint32_t, std::string> UserValues::NotesAt(int64_t sequence) {
  Advance(notes_, sequence, sequence);
  std::map<uint32_t, std::string> notes = notes_.rows[sequence];
  for (auto& [rank, text] : notes) text = Printable(text);
  return notes;
}

// Scalars that were given after their step had been sent are in the next step's row.
std::map<uint32_t, UserValues::Scalars> UserValues::ScalarsByRank(int64_t sequence) {
  Advance(scalars_, sequence, sequence + 1);
  std::map<uint32_t, Scalars> found;
  for (auto row = scalars_.rows.begin(); row != scalars_.rows.upper_bound(sequence + 1); ++row) {
    for (const auto& [rank, data] : row->second) {
      const absl::StatusOr<StepRecord> record = DecodeStep(data, 0);
      if (!record.ok()) continue;
      for (const auto& [name, value, earlier] : record->scalars) {
        if (earlier != (row->first > sequence)) continue;
        Mean mean;
        mean.Add(found[rank].try_emplace(name, value).first->second);
        mean.Add(value);
        found[rank][name] = mean.value();
      }
    }
  }
  return found;
}

UserValues::Scalars UserValues::ScalarsAt(int64_t sequence) {
  std::map<std::string, Mean> means;
  for (const auto& [rank, scalars] : ScalarsByRank(sequence)) {
    for (const auto& [name, value] : scalars) means[name].Add(value);
  }
  Scalars merged;
  for (const auto& [name, mean] : means) merged[name] = mean.value();
  return merged;
}

}  // namespace gradwatch::daemon
