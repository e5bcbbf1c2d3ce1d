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

}  // namespace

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

// "Epoch 2" on a line of its own holds for the entries below it.
const std::vector<Pair>& KeyedRows::WithEpoch(const std::vector<Pair>& pairs) {
  if (chosen_ && keys_[kEpochRole].empty() && epoch_.empty()) return pairs;
  for (const Pair& pair : pairs) {
    if (KeyOf(pair.key).fits[kEpochRole] == 0 || pair.key == kBarEpochKey) continue;
    epoch_ = pair.value;
    return pairs;
  }
  if (epoch_.empty()) return pairs;
  with_epoch_ = pairs;
  const std::string_view name = choice_[kEpochRole];
  with_epoch_.push_back({name.empty() ? "epoch" : name, epoch_});
  return with_epoch_;
}

absl::Status KeyedRows::Add(const std::vector<Pair>& pairs, uint64_t where, bool incomplete) {
  if (pairs.empty()) return absl::OkStatus();
  const std::vector<Pair>& entry = WithEpoch(pairs);
  if (chosen_) return Emit(entry, where, incomplete);
  bool measures = false;
  bool stepped = false;
  for (const Pair& pair : pairs) {
    Key& key = KeyOf(pair.key);
    stepped |= key.fits[kStepRole] > 0;
    if (!ParseNumber(pair.value, '.')) continue;
    ++key.count;
    measures |= key.measures;
  }
  // After the first loss, a step without one may show that the loss has stopped.
  if (!measures && (!stepped || sample_.empty() || sample_bytes_ > kSampleBytes / 2)) {
    return absl::OkStatus();
  }
  for (const auto& pair : sample_.emplace_back(entry, where, incomplete).pairs) {
    sample_bytes_ += sizeof(pair) + pair.first.size() + pair.second.size();
  }
  training_entries_ += measures && !IsEvaluation(pairs) ? 1 : 0;
  const bool enough = training_entries_ == kSampleEntries || sample_bytes_ > kSampleBytes;
  return enough ? Choose() : absl::OkStatus();
}

absl::Status KeyedRows::Choose() {
  chosen_ = true;
  size_t most = 0;
  for (const auto& [name, key] : known_) most = std::max(most, key.count);
  for (const auto& [name, key] : known_) {
    if (2 * key.count > most || (key.count > 4 && 20 * key.count > most))
      rows_.names.push_back(name);
  }
  std::vector<const KeptEntry*> training;
  std::vector<const KeptEntry*> evaluations;
  for (const KeptEntry& entry : sample_) {
    const std::vector<Pair> pairs = entry.Pairs();
    const auto measures = [&](const Pair& pair) {
      return KeyOf(pair.key).measures && ParseNumber(pair.value, '.');
    };
    if (std::ranges::none_of(pairs, measures)) continue;
    (IsEvaluation(pairs) ? evaluations : training).push_back(&entry);
  }
  const auto stepped = [&](const KeptEntry* entry) {
    return std::ranges::any_of(entry->pairs,
                               [&](auto& pair) { return KeyOf(pair.first).fits[kStepRole] > 0; });
  };
  // If the labelled entries are all that there is of a run, "test" is only the job's name.
  const bool few = training.size() < std::min<size_t>(3, evaluations.size()) ||
                   20 * training.size() < evaluations.size();
  has_evaluations_ = !few || std::ranges::any_of(training, stepped);
  if (!has_evaluations_) training = evaluations;
  // One mention in a long log is a banner or a summary.
  if (training.empty() || (training.size() == 1 && !stepped(training[0]) && most >= 10)) {
    return ChooseColumns(rows_.names, choice_).status();
  }
  const absl::StatusOr<ColumnChoice> keys = ChooseKeys(training, choice_);
  GW_RETURN_IF_ERROR(keys.status());
  rows_.account.columns = keys_ = *keys;
  rows_.account.adversarial_or_rl = LooksAdversarialOrRl(rows_.names, keys_[kLossRole]);
  for (const KeptEntry& entry : std::exchange(sample_, {})) {
    GW_RETURN_IF_ERROR(Emit(entry.Pairs(), entry.where, entry.incomplete));
  }
  return absl::OkStatus();
}

// The keys that fit best in this entry alone.
ColumnChoice KeyedRows::OwnKeys(const std::vector<Pair>& pairs, RowBuilder::Cells& values) {
  ColumnChoice keys;
  std::array<int, kRoles> best{};
  for (const Pair& pair : pairs) {
    const Key& key = KeyOf(pair.key);
    for (size_t role = 0; role < kRoles; ++role) {
      if (key.fits[role] <= best[role] || pair.value.empty()) continue;
      best[role] = key.fits[role];
      keys[role] = pair.key;
      values[role] = pair.value;
    }
  }
  return keys;
}

absl::Status KeyedRows::Emit(const std::vector<Pair>& pairs, uint64_t where, bool incomplete) {
  RowBuilder::Cells cells;
  bool is_drawing = false;
  for (const Pair& pair : pairs) {
    is_drawing |= pair.key == kBarStepKey;
    for (size_t role = 0; role < kRoles; ++role) {
      if (pair.key == keys_[role] && !pair.key.empty() && cells[role].empty())
        cells[role] = pair.value;
    }
  }
  if (has_evaluations_ && IsEvaluation(pairs)) {
    rows_.account.evaluations += cells[kLossRole].empty() ? 0 : 1;
    return absl::OkStatus();
  }
  const auto has_step = [&] { return !cells[kStepRole].empty() || keys_[kStepRole].empty(); };
  if (!cells[kLossRole].empty() && has_step()) {
    stranger_.reset();
    other_names_.clear();
    return rows_.Add(cells, where, incomplete, is_drawing);
  }
  RowBuilder::Cells values;
  const ColumnChoice other = OwnKeys(pairs, values);
  const auto is_plain = [&](size_t role) {
    return !choice_[role].empty() ? !values[role].empty()
                                  : KeyOf(other[role]).fits[role] >= kPlainFit;
  };
  // Another program's line may have the norm, under its own name for the step.
  if (cells[kLossRole].empty() && !has_step() && is_plain(kStepRole))
    cells[kStepRole] = values[kStepRole];
  if (is_plain(kLossRole) && is_plain(kStepRole) && !keys_[kStepRole].empty() &&
      !keys_[kLossRole].empty()) {
    if (stranger_ && stranger_->second == other) return ChangeKeys(pairs, where, incomplete);
    stranger_.emplace(KeptEntry(pairs, where, incomplete), other);
  }
  if (!has_step() && (!cells[kLossRole].empty() || !cells[kNormRole].empty())) {
    rows_.LeaveOutStepless(cells);
  } else if (!other[kLossRole].empty()) {
    ++rows_.account.misnamed;
    rows_.account.other_name = other[kLossRole];
    if (other_names_.size() == kMaxKnownKeys) other_names_.clear();
    const bool is_new = other_names_.insert(other[kLossRole].substr(0, kLongestKnownKey)).second;
    rows_.account.misnamed_rows += is_new ? 0 : 1;
  }
  return has_step() ? rows_.Add(cells, where, incomplete, is_drawing) : absl::OkStatus();
}

absl::Status KeyedRows::ChangeKeys(const std::vector<Pair>& pairs, uint64_t where,
                                   bool incomplete) {
  const auto [earlier, keys] = *std::exchange(stranger_, std::nullopt);
  LogAccount& account = rows_.account;
  --(keys[kLossRole] == keys_[kLossRole] ? account.stepless : account.misnamed);  // For `earlier`.
  if (keys[kLossRole] != account.columns[kLossRole]) account.later_loss = keys[kLossRole];
  keys_ = keys;
  GW_RETURN_IF_ERROR(Emit(earlier.Pairs(), earlier.where, earlier.incomplete));
  return Emit(pairs, where, incomplete);
}

}  // namespace gradwatch::daemon
