#include "daemon/live/inheritance.h"

#include <algorithm>
#include <map>
#include <set>

#include "daemon/store/retention.h"

namespace gradwatch::daemon {
namespace {

using Stretches = std::vector<Lineage::Stretch>;

// A second's work or so, during which no other job on this node is heard.
constexpr size_t kMaxSummaries = 1'500'000;
constexpr size_t kMaxRecordedSteps = 2000;
constexpr size_t kMaxRecordedAttempts = 64;
constexpr int64_t kStepsToCheckAgainst = 1000;

// The steps whose tensors the rules are shown too: the latest, and others spread evenly. The
// sequences are the heir's.
std::set<int64_t> ChooseRecords(const Stretches& stretches, const Roster& roster) {
  size_t tensors = 1;
  for (const auto& [number, rank] : roster.ranks()) tensors += rank.catalog.size();
  const size_t room = std::min(kMaxSummaries / tensors, kMaxRecordedSteps);
  std::vector<int64_t> recorded;
  for (size_t i = 0; i < std::min(stretches.size(), kMaxRecordedAttempts); ++i) {
    const auto& [attempt, last, shift] = stretches[i];
    for (const int64_t sequence : attempt->Sample({}).RecordedSequences()) {
      if (sequence <= last) recorded.push_back(sequence + shift);
    }
  }
  std::ranges::sort(recorded);
  if (recorded.size() <= room) return {recorded.begin(), recorded.end()};
  const size_t latest = std::min<size_t>(kRingSteps, room / 2);
  std::set<int64_t> chosen(recorded.end() - static_cast<ptrdiff_t>(latest), recorded.end());
  for (size_t i = 0; i < room - latest; ++i) {
    chosen.insert(recorded[i * (recorded.size() - latest) / (room - latest)]);
  }
  return chosen;
}

// An earlier attempt's ranks, with their tensors under the heir's ids.
class Ancestors {
 public:
  Ancestors(History& attempt, Roster& roster) : attempt_(attempt), roster_(roster) {}

  ClosedStep StepOf(const StepRow& row) {
    std::vector<RankStep> records = attempt_.Sample({}).Records(row.sequence);
    if (records.empty()) return {row};
    for (RankStep& each : records) {
      const auto [twin, is_new] = ranks_.try_emplace(each.rank->number, Rank{each.rank->number});
      if (is_new) {
        for (const TensorInfo& tensor : each.rank->catalog) roster_.AddTensor(twin->second, tensor);
      }
      each.rank = &twin->second;
    }
    ClosedStep step = MergeRanks(roster_, std::move(records));
    static_cast<StepRow&>(step) = row;
    return step;
  }

 private:
  History& attempt_;
  Roster& roster_;
  std::map<uint32_t, Rank> ranks_;
};

std::string NameOfTensor(const Roster& roster, std::span<const uint32_t> hashes) {
  for (const auto& [number, rank] : roster.ranks()) {
    for (size_t i = 0; i < rank.catalog.size(); ++i) {
      if (std::ranges::binary_search(hashes, rank.places[i].name_hash)) return rank.catalog[i].name;
    }
  }
  return "";
}

}  // namespace

void PassOnBaselines(Lineage& lineage, const Descent& descent, const Snapshot& first,
                     uint32_t world_size, int64_t steps, Roster& roster, Engine& engine) {
  Stretches stretches = lineage.StretchesUpTo(descent);
  if (stretches.empty()) return;
  History& parent = *stretches.front().attempt;
  Resumption resumption{.attempt = descent.attempt,
                        .step = descent.at.step,
                        .change = ChangeSince(parent, descent.at.sequence, first, world_size),
                        .rates_now = first.rates};
  if (!descent.goes_on && resumption.change.weights != Change::Match::kDiffers) return;
  resumption.tensor = NameOfTensor(roster, resumption.change.differing);
  for (const Snapshot& then : parent.SnapshotsAt(descent.at.sequence)) {
    resumption.rates_then.push_back(then.rates);
  }
  parent.Sample({}).ForEachStep(
      [&](const StepRow& row, Applied) {
        resumption.after.emplace_back(row).sequence += stretches.front().shift;
      },
      descent.at.sequence + 1, descent.at.sequence + 2);

  const int64_t oldest = descent.goes_on ? -steps : -std::min(steps, kStepsToCheckAgainst);
  std::erase_if(stretches, [&](const auto& each) { return each.last + each.shift < oldest; });
  const std::set<int64_t> recorded =
      descent.goes_on ? ChooseRecords(stretches, roster) : std::set<int64_t>();
  for (auto each = stretches.rbegin(); each != stretches.rend(); ++each) {
    Ancestors ancestors(*each->attempt, roster);
    const auto learn = [&, shift = each->shift](const StepRow& row, Applied) {
      ClosedStep step =
          recorded.contains(row.sequence + shift) ? ancestors.StepOf(row) : ClosedStep{row};
      step.sequence += shift;
      if (descent.goes_on) engine.Learn(step);
      if (step.sequence >= -kStepsToCheckAgainst) resumption.before.push_back(step);
    };
    each->attempt->Sample({}).ForEachStep(learn, std::max<int64_t>(oldest - each->shift, 0),
                                          each->last);
  }
  engine.Resume(resumption);
}

}  // namespace gradwatch::daemon
