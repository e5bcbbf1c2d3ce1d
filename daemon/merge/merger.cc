#include "daemon/merge/merger.h"

#include <algorithm>
#include <utility>

namespace gradwatch::daemon {

void Merger::Add(const Rank& rank, StepRecord record, Seconds now) {
  Waiting& waiting = waiting_[record.sequence];
  if (waiting.ranks.empty()) waiting.deadline = now + kDeadline;
  const size_t bytes = sizeof(RankStep) + record.observations.size() * sizeof(Observation) +
                       record.absent.size() * sizeof(uint32_t);
  waiting.bytes += bytes;
  waiting_bytes_ += bytes;
  waiting.ranks.push_back({&rank, std::move(record)});
}

bool Merger::AllHeard(uint64_t sequence) const {
  if (roster_.ranks().size() < local_ranks_ && !ranks_missing_) return false;
  return std::all_of(roster_.ranks().begin(), roster_.ranks().end(), [&](const auto& entry) {
    const Rank& rank = entry.second;
    return rank.next_sequence > sequence || rank.goodbye || (ranks_missing_ && rank.stream == 0);
  });
}

std::optional<ClosedStep> Merger::CloseNext(Seconds now) {
  if (waiting_.empty()) return std::nullopt;
  auto& [sequence, waiting] = *waiting_.begin();
  if (!AllHeard(sequence)) {
    if (now < waiting.deadline && !is_full()) return std::nullopt;
    ranks_missing_ = true;
  }
  ClosedStep step = MergeRanks(roster_, std::move(waiting.ranks));
  step.partial = step.ranks.size() < std::max<size_t>(local_ranks_, roster_.ranks().size());
  if (!step.partial) ranks_missing_ = false;
  next_sequence_ = sequence + 1;
  waiting_bytes_ -= waiting.bytes;
  waiting_.erase(waiting_.begin());
  return step;
}

}  // namespace gradwatch::daemon
