#include "daemon/replay/key_choice.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/status.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

using Entries = std::vector<const KeptEntry*>;

// A key that is this many times rarer than another is a setting or a summary, and no column.
constexpr size_t kRarer = 20;

bool HasRole(const KeptEntry& entry, size_t role, const ColumnChoice& choice) {
  return std::ranges::any_of(entry.pairs,
                             [&](const auto& pair) { return Fit(pair.first, role, choice) > 0; });
}

const std::string* ValueOf(const KeptEntry& entry, const std::string& key) {
  const auto pair = std::ranges::find_if(entry.pairs, [&](auto& p) { return p.first == key; });
  return pair == entry.pairs.end() ? nullptr : &pair->second;
}

absl::StatusOr<ColumnChoice> BestKeys(const Entries& entries, const ColumnChoice& choice,
                                      size_t rarer = kRarer) {
  std::map<std::string, size_t> counts;
  for (const KeptEntry* entry : entries) {
    for (const auto& [key, value] : entry->pairs) ++counts[key];
  }
  std::vector<std::string> names;
  for (const auto& [key, count] : counts) {
    const bool common = rarer * count > entries.size() && (count > 1 || entries.size() <= 3);
    if (common || std::ranges::count(choice, key) > 0) names.push_back(key);
  }
  const absl::StatusOr<ColumnPositions> columns = ChooseColumns(names, choice);
  GW_RETURN_IF_ERROR(columns.status());
  ColumnChoice keys;
  for (size_t role = 0; role < kRoles; ++role) {
    if ((*columns)[role]) keys[role] = names[*(*columns)[role]];
  }
  return keys;
}

// With no step, whole epochs that rise from entry to entry will do, but for a restart now and then.
bool CountsEntries(const Entries& entries, const std::string& key) {
  std::optional<double> last;
  size_t restarts = 0;
  for (const KeptEntry* entry : entries) {
    const std::string* const text = ValueOf(*entry, key);
    if (text == nullptr) return false;
    const auto epoch = ParseNumber(std::string_view(*text).substr(0, text->find('/')), '.');
    if (!epoch || *epoch != std::floor(*epoch)) return false;
    restarts += epoch <= last ? 1 : 0;
    last = epoch;
  }
  return entries.size() > 1 + 4 * restarts;
}

}  // namespace

KeptEntry::KeptEntry(const std::vector<Pair>& from, uint64_t where, bool incomplete)
    : where(where), incomplete(incomplete) {
  for (const Pair& pair : from) pairs.emplace_back(pair.key, pair.value);
}

std::vector<Pair> KeptEntry::Pairs() const {
  std::vector<Pair> views;
  views.reserve(pairs.size());
  for (const auto& [key, value] : pairs) views.push_back({key, value});
  return views;
}

absl::StatusOr<ColumnChoice> ChooseKeys(Entries entries, const ColumnChoice& choice) {
  Entries stepped = entries;
  std::erase_if(stepped, [&](auto* entry) { return !HasRole(*entry, kStepRole, choice); });
  // Two programs may write the same steps. The lines that say most are the ones to read.
  Entries full = stepped;
  std::erase_if(full, [&](auto* entry) {
    return !HasRole(*entry, kLossRole, choice) || !HasRole(*entry, kNormRole, choice);
  });
  absl::StatusOr<ColumnChoice> keys =
      BestKeys(3 * full.size() > entries.size() ? full : entries, choice);
  if (!keys.ok()) keys = BestKeys(entries, choice);
  GW_RETURN_IF_ERROR(keys.status());

  // One of the loss and the norm may be logged far less often than the other.
  if (const auto rare = BestKeys(stepped, choice, stepped.size()); rare.ok()) {
    for (const size_t role : {kLossRole, kNormRole}) {
      if ((*keys)[role].empty()) (*keys)[role] = (*rare)[role];
    }
  }
  // The step and the epoch are those beside the loss.
  std::erase_if(entries, [&](auto* entry) { return !ValueOf(*entry, (*keys)[kLossRole]); });
  if (const auto beside = BestKeys(entries, choice); beside.ok() && !entries.empty()) {
    if (choice[kStepRole].empty()) (*keys)[kStepRole] = (*beside)[kStepRole];
    if (choice[kEpochRole].empty()) (*keys)[kEpochRole] = (*beside)[kEpochRole];
  }
  // A line that is printed now and then does not take the place of a bar that has every step.
  const auto most_have = [&](const std::string& key) {
    const auto has = [&](auto* entry) { return ValueOf(*entry, key) != nullptr; };
    return 2 * std::ranges::count_if(entries, has) > std::ssize(entries);
  };
  if (choice[kStepRole].empty() && !most_have((*keys)[kStepRole]) &&
      most_have(std::string(kBarStepKey))) {
    (*keys)[kStepRole] = kBarStepKey;
  }
  if ((*keys)[kStepRole].empty() && choice[kStepRole].empty() &&
      CountsEntries(entries, (*keys)[kEpochRole])) {
    std::swap((*keys)[kStepRole], (*keys)[kEpochRole]);
  }
  return keys;
}

}  // namespace gradwatch::daemon
