#include "daemon/views/difference.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <utility>
#include <vector>

namespace gradwatch::daemon {
namespace {

using RankHashes = std::map<uint32_t, StepHash>;

class Timeline {
 public:
  struct Entry {
    History* history;
    StepRow row;
  };

  explicit Timeline(std::span<const Lineage::Stretch> stretches) : stretches_(stretches) {
    for (const auto& [history, last, shift] : stretches) {
      const auto kept = static_cast<int64_t>(history->row().steps);
      int64_t found = 0;
      history->ForEachStep([&](const StepRow&, Applied) { ++found; });
      deleted_ += std::clamp<int64_t>(kept - found, 0, std::min(last, kept) + 1);
    }
  }

  // The next step, or null at the end. Only about kStepsInAnswer steps are held at a time.
  const Entry* Peek() {
    while (entries_.size() < 2 && !stretches_.empty()) ReadPage();
    return entries_.empty() ? nullptr : &entries_.front();
  }
  void Pop() { entries_.pop_front(); }

  uint64_t deleted() const { return deleted_; }

  RankHashes HashesOf(const Entry& entry) {
    const uint64_t sequence = entry.row.sequence;
    if (entry.history != paged_ || sequence - first_ >= kHashedStepsInAnswer) {
      paged_ = entry.history;
      first_ = sequence;
      page_ = paged_->Hashes(sequence);
    }
    if (const auto stored = page_.find(sequence); stored != page_.end()) return stored->second;
    RankHashes hashes;  // A store of release 0.1 has none, but may have the records.
    if (const std::optional<ClosedStep> step = entry.history->Recorded(sequence)) {
      for (const auto& [rank, record] : step->ranks)
        hashes[rank->number] = StepHash::Of(*rank, record);
    }
    return hashes;
  }

 private:
  void ReadPage() {
    History* const history = stretches_.back().attempt;
    const int64_t last =
        std::min(stretches_.back().last, static_cast<int64_t>(history->row().next_sequence));
    const int64_t end = std::min(last, next_ + static_cast<int64_t>(kStepsInAnswer) - 2);
    const auto add = [&](const StepRow& row, Applied) {
      // A resume may take its checkpoint's step again.
      if (!entries_.empty() && entries_.back().history != history &&
          entries_.back().row.step == row.step) {
        entries_.pop_back();
      }
      entries_.push_back({history, row});
    };
    if (next_ <= end) history->ForEachStep(add, next_, end);
    next_ = end < last ? end + 1 : 0;
    if (next_ == 0) stretches_ = stretches_.first(stretches_.size() - 1);
  }

  std::span<const Lineage::Stretch> stretches_;  // Those that are left. The oldest is last.
  int64_t next_ = 0;
  std::deque<Entry> entries_;
  History* paged_ = nullptr;
  uint64_t first_ = 0;
  uint64_t deleted_ = 0;
  Reader::Hashes page_;
};

struct Parting {
  std::vector<uint32_t> ranks;  // Those that differ in the earliest part in which any does.
  size_t part = std::size(StepHash::kKindOfPart);
  bool compared = false;
};

Parting PartingOf(const RankHashes& a, const RankHashes& b) {
  Parting parting;
  for (const auto& [rank, ours] : a) {
    const auto theirs = b.find(rank);
    for (size_t part = 0; theirs != b.end() && part < ours.parts.size() && part <= parting.part;
         ++part) {
      const auto [names, values] = theirs->second.parts[part];
      if (names == 0 || names != ours.parts[part].names) continue;
      parting.compared = true;
      if (values == ours.parts[part].values) continue;
      if (std::exchange(parting.part, part) != part) parting.ranks.clear();
      parting.ranks.push_back(rank);
    }
  }
  return parting;
}

const RankStep* RecordOf(const ClosedStep& step, uint32_t rank) {
  const auto found = std::ranges::find_if(
      step.ranks, [&](const RankStep& each) { return each.rank->number == rank; });
  return found == step.ranks.end() ? nullptr : &*found;
}

// Ranks run the same code, so the one that differs earliest in its record has infected the others.
void FindTensor(const ClosedStep& a, const ClosedStep& b, const Parting& parting,
                Difference& difference) {
  size_t earliest = SIZE_MAX;
  for (const uint32_t rank : parting.ranks) {
    const RankStep* const ours = RecordOf(a, rank);
    const RankStep* const theirs = RecordOf(b, rank);
    if (ours == nullptr || theirs == nullptr) continue;
    std::map<std::pair<Kind, std::string_view>, uint32_t> fingerprints;
    for (const Observation& seen : theirs->record.observations) {
      const TensorInfo& tensor = theirs->rank->catalog[seen.tensor];
      fingerprints[{tensor.kind, tensor.name}] = seen.summary.fingerprint;
    }
    size_t place = 0;
    for (const Observation& seen : ours->record.observations) {
      const TensorInfo& tensor = ours->rank->catalog[seen.tensor];
      if (StepHash::PartOf(tensor.kind) != parting.part) continue;
      if (place++ >= earliest) break;
      const auto other = fingerprints.find({tensor.kind, tensor.name});
      if (other == fingerprints.end() || other->second == seen.summary.fingerprint) continue;
      earliest = place - 1;
      difference = {difference.step, rank, tensor.kind, tensor.name};
    }
  }
}

bool Differ(std::optional<double> a, std::optional<double> b) {
  return a && b && *a != *b && !(std::isnan(*a) && std::isnan(*b));
}

Difference Locate(const Timeline::Entry& a, const Timeline::Entry& b, const Parting& parting) {
  Difference found{a.row.step, parting.ranks.front(), StepHash::kKindOfPart[parting.part]};
  const std::optional<ClosedStep> first = a.history->Recorded(a.row.sequence);
  const std::optional<ClosedStep> second = b.history->Recorded(b.row.sequence);
  if (first && second) FindTensor(*first, *second, parting, found);
  return found;
}

bool RandomDiffers(const RankHashes& a, const RankHashes& b) {
  return std::ranges::any_of(a, [&](const auto& entry) {
    const auto other = b.find(entry.first);
    return other != b.end() && entry.second.random != 0 && other->second.random != 0 &&
           entry.second.random != other->second.random;
  });
}

}  // namespace

Comparison Compare(std::span<const Lineage::Stretch> a, std::span<const Lineage::Stretch> b) {
  Timeline ours(a);
  Timeline theirs(b);
  Comparison result{.deleted_steps = std::max(ours.deleted(), theirs.deleted())};
  bool rates_differed = false;
  bool random_differed = false;  // The RNG state differed in the step before, with no effect.
  while (ours.Peek() != nullptr && theirs.Peek() != nullptr) {
    const Timeline::Entry* const x = ours.Peek();
    const Timeline::Entry* const y = theirs.Peek();
    if (x->row.step != y->row.step) {
      (x->row.step < y->row.step ? ours : theirs).Pop();
      continue;
    }
    if (result.equal_steps == 0) result.first_step = x->row.step;
    result.last_step = x->row.step;
    const RankHashes mine = ours.HashesOf(*x);
    const RankHashes other = theirs.HashesOf(*y);
    const Parting parting = PartingOf(mine, other);
    if (!parting.ranks.empty()) {
      Difference& found = result.difference.emplace(Locate(*x, *y, parting));
      // What the last update did shows in the weights, or in all that is made from them.
      const bool after_update = parting.part <= StepHash::kForward && result.equal_steps > 0;
      if (after_update && rates_differed) {
        found.cause = Difference::Cause::kLearningRate;
      } else if (after_update && (x->row.sequence == 1) != (y->row.sequence == 1)) {
        found.cause = Difference::Cause::kOptimizerState;  // A resume, whose first step was equal.
      } else if (parting.part != StepHash::kWeights && !random_differed &&
                 RandomDiffers(mine, other)) {
        found.cause = Difference::Cause::kRandom;
      }
      return result;
    }
    // The loss and the norm are the whole job's, so they also show a rank whose store is not here.
    if (const bool loss = Differ(x->row.loss, y->row.loss);
        loss || Differ(x->row.grad_norm, y->row.grad_norm)) {
      result.difference = {.step = x->row.step, .kind = loss ? Kind::kLoss : Kind::kGrad};
      return result;
    }
    ++result.equal_steps;
    result.coarse_steps += parting.compared ? 0 : 1;
    rates_differed |= Differ(x->row.learning_rate, y->row.learning_rate);
    random_differed = RandomDiffers(mine, other);
    ours.Pop();
    theirs.Pop();
  }
  return result;
}

}  // namespace gradwatch::daemon
