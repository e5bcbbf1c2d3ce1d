#include "daemon/replay/keyed_rows.h"

#include <algorithm>

#include "base/status.h"
#include "daemon/replay/numbers.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kSampleEntries = 500;
constexpr size_t kSampleBytes = 16 << 20;
constexpr size_t kMaxKnownKeys = 10'000;
constexpr size_t kLongestKnownKey = 1024;
// A key that is this many times rarer than another is a setting or a summary, and no column.
constexpr size_t kRarer = 20;

}  // namespace

KeyedRows::Held::Held(const std::vector<Pair>& from, uint64_t where, bool incomplete)
    : where(where), incomplete(incomplete) {
  for (const Pair& pair : from) pairs.emplace_back(pair.key, pair.value);
}

std::vector<Pair> KeyedRows::Held::Pairs() const {
  std::vector<Pair> views;
  views.reserve(pairs.size());
  for (const auto& [key, value] : pairs) views.push_back({key, value});
  return views;
}

KeyedRows::Key& KeyedRows::KeyOf(std::string_view name) {
  name = name.substr(0, kLongestKnownKey);
  if (const auto known = known_.find(name); known != known_.end()) return known->second;
  if (known_.size() == kMaxKnownKeys) known_.clear();
  Key key;
  for (size_t role = 0; role < kRoles; ++role) key.fits[role] = Fit(name, role, choice_);
  for (const size_t role : {kLossRole, kNormRole}) {
    key.measures |= key.fits[role] > 0 || Fit(name, role, {}) > 0;
  }
  return known_.emplace(name, key).first->second;
}

absl::Status KeyedRows::Add(const std::vector<Pair>& pairs, uint64_t where, bool incomplete) {
  if (chosen_) return Emit(pairs, where, incomplete);
  bool measures = false;
  for (const Pair& pair : pairs) {
    if (!ParseNumber(pair.value, '.')) continue;
    Key& key = KeyOf(pair.key);
    ++key.count;
    measures |= key.measures;
  }
  if (!measures) return absl::OkStatus();
  for (const auto& pair : held_.emplace_back(pairs, where, incomplete).pairs) {
    held_bytes_ += sizeof(pair) + pair.first.size() + pair.second.size();
  }
  return held_.size() < kSampleEntries && held_bytes_ < kSampleBytes ? absl::OkStatus() : Choose();
}

bool KeyedRows::Has(const Held& entry, size_t role) {
  return std::ranges::any_of(entry.pairs,
                             [&](const auto& pair) { return KeyOf(pair.first).fits[role] > 0; });
}

absl::StatusOr<ColumnChoice> KeyedRows::ChooseBy(const std::vector<const Held*>& entries) const {
  std::map<std::string, size_t> counts;
  size_t most = 0;
  for (const Held* entry : entries) {
    for (const auto& [key, value] : entry->pairs) most = std::max(most, ++counts[key]);
  }
  std::vector<std::string> names;
  for (const auto& [key, count] : counts) {
    if (kRarer * count > most || std::ranges::count(choice_, key) > 0) names.push_back(key);
  }
  const absl::StatusOr<ColumnPositions> columns = ChooseColumns(names, choice_);
  GW_RETURN_IF_ERROR(columns.status());
  ColumnChoice keys;
  for (size_t role = 0; role < kRoles; ++role) {
    if ((*columns)[role]) keys[role] = names[*(*columns)[role]];
  }
  return keys;
}

absl::Status KeyedRows::Choose() {
  chosen_ = true;
  size_t most = 0;
  for (const auto& [name, key] : known_) most = std::max(most, key.count);
  for (const auto& [name, key] : known_) {
    if (2 * key.count > most) rows_.names.push_back(name);
  }
  // One mention in a long log is a banner or a summary.
  if (held_.size() == 1 && most >= kRarer / 2 && !Has(held_[0], kStepRole)) held_.clear();

  // Two programs may write the same steps. The lines that say most are the ones to read.
  std::vector<const Held*> all;
  std::vector<const Held*> full;
  for (const Held& entry : held_) {
    all.push_back(&entry);
    if (Has(entry, kStepRole) && Has(entry, kLossRole) && Has(entry, kNormRole)) {
      full.push_back(&entry);
    }
  }
  absl::StatusOr<ColumnChoice> keys = ChooseBy(3 * full.size() > all.size() ? full : all);
  if (!keys.ok()) keys = ChooseBy(all);
  if (!keys.ok() && all.empty()) return ChooseColumns(rows_.names, choice_).status();
  GW_RETURN_IF_ERROR(keys.status());
  keys_ = *keys;
  // The step is the one beside the loss.
  std::erase_if(all, [&](const Held* entry) {
    return std::ranges::none_of(entry->pairs, [&](auto& p) { return p.first == keys_[kLossRole]; });
  });
  if (keys = ChooseBy(all); keys.ok() && !(*keys)[kStepRole].empty()) {
    keys_[kStepRole] = (*keys)[kStepRole];
  }
  rows_.account.columns = keys_;
  rows_.account.adversarial_or_rl = LooksAdversarialOrRl(rows_.names, keys_[kLossRole]);
  for (const Held& held : std::exchange(held_, {})) {
    GW_RETURN_IF_ERROR(Emit(held.Pairs(), held.where, held.incomplete));
  }
  return absl::OkStatus();
}

absl::Status KeyedRows::Emit(const std::vector<Pair>& pairs, uint64_t where, bool incomplete) {
  RowBuilder::Cells cells;
  for (const Pair& pair : pairs) {
    for (size_t role = 0; role < kRoles; ++role) {
      if (pair.key == keys_[role] && cells[role].empty()) cells[role] = pair.value;
    }
  }
  const bool measures = !cells[kLossRole].empty() || !cells[kNormRole].empty();
  if (!measures || (cells[kStepRole].empty() && !keys_[kStepRole].empty())) {
    rows_.account.stepless += cells[kLossRole].empty() ? 0 : 1;
    return TryOtherKeys(pairs, where, incomplete);
  }
  stranger_.reset();
  return rows_.Add(cells, where, incomplete);
}

absl::Status KeyedRows::TryOtherKeys(const std::vector<Pair>& pairs, uint64_t where,
                                     bool incomplete) {
  if (keys_[kStepRole].empty() || keys_[kLossRole].empty()) return absl::OkStatus();
  ColumnChoice other;
  for (const Pair& pair : pairs) {
    const Key& key = KeyOf(pair.key);
    for (size_t role = 0; role < kRoles; ++role) {
      const int enough = role <= kLossRole && choice_[role].empty() ? kPlainFit : 1;
      if (key.fits[role] >= enough && other[role].empty() && !pair.value.empty()) {
        other[role] = pair.key;
      }
    }
  }
  if (other[kStepRole].empty() || other[kLossRole].empty()) return absl::OkStatus();
  if (!stranger_ || stranger_->second != other) {
    stranger_.emplace(Held(pairs, where, incomplete), other);
    return absl::OkStatus();
  }
  const Held earlier = std::exchange(stranger_, std::nullopt)->first;
  if (other[kLossRole] == keys_[kLossRole]) {
    rows_.account.stepless -= std::min<uint64_t>(rows_.account.stepless, 2);
  } else if (other[kLossRole] != rows_.account.columns[kLossRole]) {
    rows_.account.later_loss = other[kLossRole];
  }
  keys_ = other;
  GW_RETURN_IF_ERROR(Emit(earlier.Pairs(), earlier.where, earlier.incomplete));
  return Emit(pairs, where, incomplete);
}

}  // namespace gradwatch::daemon
