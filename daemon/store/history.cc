#include "daemon/store/history.h"

#include <algorithm>
#include <utility>

#include "daemon/store/lineage.h"
#include "daemon/store/source_pool.h"
#include "proto/codec.h"

namespace gradwatch::daemon {
namespace {

Snapshot Joined(const std::map<uint32_t, Snapshot>& by_rank) {
  std::vector<Snapshot> parts;
  parts.reserve(by_rank.size());
  for (const auto& [rank, part] : by_rank) parts.push_back(part);
  return Snapshot::Join(parts);
}

}  // namespace

void History::AddPart(Part part) {
  // A node that has not seen the end may only have been stopped before it.
  const End end = std::max(row_.end, part.row.end);
  const auto standing = [](const AttemptRow& row) { return std::pair(row.steps, !row.unheard()); };
  std::vector<std::string> unseen = row_.unseen;
  if (parts_.empty() || standing(part.row) > standing(row_)) row_ = part.row;
  row_.end = end;
  row_.unseen = std::move(unseen);
  for (const std::string& signal : part.row.unseen) row_.AddUnseen(signal);
  // A node's own store stands in for what the node has archived, unless the archive is newer.
  const auto twin = std::ranges::find_if(parts_, [&](const Part& other) {
    return other.archived != part.archived && other.row.node == part.row.node &&
           other.row.started == part.row.started;
  });
  if (twin == parts_.end()) return parts_.push_back(std::move(part));
  if (part.peers.empty()) part.peers = twin->peers;
  twin->peers = part.peers;
  const bool is_read = twin < parts_.begin() + static_cast<ptrdiff_t>(parts_read_);
  if (!is_read &&
      std::pair(part.row.updated, !part.archived) > std::pair(twin->row.updated, !twin->archived)) {
    *twin = std::move(part);
  }
}

std::span<const History::Part> History::FirstParts() const {
  constexpr size_t kNodes = 16;
  return std::span(parts_).first(std::min(parts_.size(), kNodes));
}

const Roster& History::roster() {
  if (!roster_) {
    roster_.emplace();
    for (const Part& part : parts_) part.reader->LoadRanks(part.row.id, *roster_);
  }
  return *roster_;
}

// The attempt's daemons may not have had the stores that show what it was resumed from.
std::vector<Incident> History::WithInheritedHarm() {
  std::vector<Incident> incidents = MergedIncidents();
  const auto ruins = [](const Incident& each) {
    return each.stands() && each.severity == Severity::kCritical;
  };
  const std::optional<Descent>& descent = lineage_->DescentOf(*this);
  if (!descent || !descent->proven || (start()->descent && start()->descent->proven) ||
      std::ranges::any_of(incidents, ruins)) {
    return incidents;
  }
  for (const Incident& harm : lineage_->PastOf(*this).With(incidents)) {
    if (!ruins(harm) || harm.first.sequence >= 0) continue;
    Incident& carried =
        *incidents.insert(incidents.begin(), CarriedOn(harm, {0, start()->first_step}));
    carried.id = IncidentId(row_.name + harm.id);
    carried.owner = row_.owner;
    carried.job = row_.job;
    carried.attempt = row_.name;
  }
  return incidents;
}

std::vector<Incident> History::Incidents() {
  std::vector<Incident> incidents = WithInheritedHarm();
  MarkSafeSteps(incidents, [this] { return lineage_->PastOf(*this); });
  NameCheckpoint(incidents, [this](int64_t limit) { return lineage_->Choose(*this, limit); });
  return incidents;
}

Verdict History::verdict() { return VerdictOf(row_, WithInheritedHarm()); }

std::optional<SafeStep> History::Safe() {
  const Past past = lineage_->PastOf(*this);
  const std::optional<Point> safe = SafePointOf(past.With(MergedIncidents()), Doubts::kCount);
  return safe ? std::optional(past.Name(*safe)) : std::nullopt;
}

const std::optional<Start>& History::start() {
  if (start_) return *start_;
  std::optional<Start>& best = start_.emplace();
  const auto standing = [](const Start& start) {
    return std::pair(start.descent && start.descent->proven, start.descent.has_value());
  };
  for (const Part& part : parts_) {
    if (part.start && (!best || standing(*part.start) > standing(*best))) best = part.start;
  }
  for (const Part& part : parts_) {
    if (part.start && part.row.steps == row_.steps) best->suspect = part.start->suspect;
  }
  if (best || row_.steps == 0) return best;
  // An older release stored this attempt with no start, and its oldest steps may be gone.
  const std::vector<StepRow> first = parts_.front().reader->Steps(parts_.front().row.id, 0, 1);
  best = first.empty() ? Start{} : Start{first[0].step - first[0].sequence, !first[0].relative};
  return best;
}

std::optional<StepRow> History::StepAt(int64_t sequence) {
  for (const Part& part : FirstParts()) {
    const std::vector<StepRow> rows = part.reader->Steps(part.row.id, sequence, 1);
    if (!rows.empty() && rows.front().sequence == sequence) return rows.front();
  }
  return std::nullopt;
}

std::optional<StepRow> History::LastStep() {
  const auto next = static_cast<int64_t>(row_.next_sequence);
  const std::optional<StepRow> last = StepAt(next - 1);
  return last ? last : StepAt(next - 2);  // The process may have ended within the last step.
}

const std::vector<Save>& History::saves() {
  if (saves_) return *saves_;
  Link all;
  for (const Part& part : parts_) {
    // One rank alone may have declared the checkpoints, on any node.
    if (&part >= std::to_address(FirstParts().end()) && !all.saves.empty()) break;
    Reader::Saves own = part.reader->SavesOf(part.row.id);
    lost_saves_ |= own.some_lost;
    for (Checkpoint& each : own.checkpoints) {
      if (!each.moved_from.empty()) continue;
      if (!each.sequence) each.sequence = each.step - (start() ? start()->first_step : 0);
      // A rank does not know the numbers that its daemon gives the steps.
      if (start() && (!start()->numbered || each.sequence == -1)) {
        each.step = start()->first_step + *each.sequence;
      }
      AddUnheardReading(each);
      const bool by_all = each.declarers >= part.row.local_ranks;
      all.Add(each).declarers += each.declarers + (by_all ? part.peers.size() : 0);
    }
  }
  return saves_.emplace(std::move(all.saves));
}

void History::AddUnheardReading(Checkpoint& checkpoint) {
  if (checkpoint.reading.empty()) return;
  absl::StatusOr<StepRecord> reading =
      DecodeStep(std::exchange(checkpoint.reading, {}), kMaxTensors);
  const auto rank = roster().ranks().find(checkpoint.rank);
  if (!reading.ok() || rank == roster().ranks().end() || !reading->observations.empty()) return;
  // The daemon may never have heard the names of the optimizer's state.
  std::erase_if(reading->weights, [&](const Observation& each) {
    return each.tensor >= rank->second.catalog.size();
  });
  unheard_[*checkpoint.sequence][checkpoint.rank] = Snapshot::Of(rank->second, *reading);
}

std::vector<Point> History::UnheardMatches(uint64_t digest) {
  std::vector<Point> points;
  if (row_.end == End::kClean) return points;
  for (const Save& save : saves()) {
    const auto ranks = unheard_.find(*save.sequence);
    if (ranks != unheard_.end() && Joined(ranks->second).Digest() == digest) {
      points.push_back({*save.sequence, save.step});
    }
  }
  return points;
}

std::vector<Snapshot> History::SnapshotsAt(int64_t sequence) {
  std::map<bool, std::vector<Snapshot>> parts;
  for (const Part& part : FirstParts()) {
    for (auto& [at_save, each] : part.reader->Snapshots(part.row.id, sequence)) {
      parts[at_save].push_back(std::move(each));
    }
  }
  std::vector<Snapshot> joined;
  joined.reserve(parts.size());
  for (const auto& [at_save, each] : parts) joined.push_back(Snapshot::Join(each));
  if (joined.empty() && !saves().empty() && unheard_.contains(sequence)) {
    joined.push_back(Joined(unheard_[sequence]));
  }
  return joined;
}

std::vector<Point> History::Points(uint64_t limit) {
  return parts_.front().reader->Points(parts_.front().row.id, limit);
}

Reader::Hashes History::Hashes(uint64_t sequence) {
  Reader::Hashes hashes;
  for (const Part& part : parts_) part.reader->LoadHashes(part.row.id, sequence, hashes);
  return hashes;
}

// A daemon closes an attempt's incidents when the next attempt begins, but only if the next attempt
// reports to the same daemon.
void History::NoteNextAttempt(const History& next) {
  std::set<const Reader*> told;
  for (const Part& part : next.parts_) told.insert(part.reader);
  bool untold = false;
  for (const Part& part : parts_) {
    if (told.contains(part.reader)) continue;
    if (part.row.updated > next.row_.started) return;  // They ran side by side.
    untold = true;
  }
  superseded_ = untold;
  if (superseded_ && !row_.ended()) row_.end = End::kCutShort;
}

History& History::Sample(const std::vector<uint32_t>& ranks) {
  // Of all the ranks' catalogs. A flight record of so many takes a few seconds to read.
  constexpr size_t kMaxSampledTensors = 100'000;
  constexpr size_t kFewestNodes = 2;
  // The archive has the tensors of only a few nodes.
  if (parts_.size() <= kFewestNodes || std::ranges::any_of(parts_, &Part::archived)) return *this;
  Roster first;
  parts_.front().reader->LoadRanks(parts_.front().row.id, first);
  size_t tensors = 1;
  for (const auto& [number, rank] : first.ranks()) tensors += rank.catalog.size();
  const size_t room = std::clamp(kMaxSampledTensors / tensors, kFewestNodes, SourcePool::kMaxOpen);
  if (parts_.size() <= room) return *this;

  std::set<size_t> chosen;
  for (const uint32_t rank : ranks) {
    const auto part = part_of_rank_.find(rank);
    if (part != part_of_rank_.end() && chosen.size() < room / 2) chosen.insert(part->second);
  }
  const size_t others = room - chosen.size();
  for (size_t i = 0; i < others; ++i) chosen.insert(i * parts_.size() / others);
  std::unique_ptr<History>& sample = samples_[{chosen.begin(), chosen.end()}];
  if (!sample) {
    sample = std::make_unique<History>();
    sample->row_ = row_;
    sample->start_ = start();
    for (const size_t part : chosen) sample->parts_.push_back(parts_[part]);
  }
  return *sample;
}

void History::ForEachStep(const std::function<void(const StepRow&, Applied)>& visit, uint64_t first,
                          uint64_t last) {
  const size_t page_size = std::min<uint64_t>(kStepsInAnswer, last - first + 2);
  std::optional<StepRow> held;
  for (uint64_t from = first;;) {
    std::vector<StepRow> page;
    for (const Part& part : parts_) {
      const std::vector<StepRow> rows = part.reader->Steps(part.row.id, from, page_size);
      std::vector<StepRow> both;
      std::set_union(page.begin(), page.end(), rows.begin(), rows.end(), std::back_inserter(both),
                     [](const StepRow& a, const StepRow& b) { return a.sequence < b.sequence; });
      page = std::move(both);
    }
    if (page.empty()) break;
    page.resize(std::min(page.size(), page_size));
    for (const StepRow& step : page) {
      const bool follows = held && step.sequence == held->sequence + 1;
      if (held) visit(*held, follows ? step.previous_applied : Applied::kUnknown);
      if (std::cmp_greater(step.sequence, last)) return;
      held = step;
    }
    from = page.back().sequence + 1;
  }
  if (held) visit(*held, row_.last_applied);
}

std::vector<uint64_t> History::RecordedSequences() {
  std::set<uint64_t> sequences;
  for (const Part& part : parts_) {
    for (const uint64_t sequence : part.reader->RecordedSequences(part.row.id))
      sequences.insert(sequence);
  }
  return {sequences.begin(), sequences.end()};
}

std::vector<RankStep> History::Records(uint64_t sequence) {
  std::vector<RankStep> records;
  std::set<const Rank*> seen;
  for (const Part& part : parts_) {
    for (RankStep& record : part.reader->Records(part.row.id, sequence, roster())) {
      if (seen.insert(record.rank).second) records.push_back(std::move(record));
    }
  }
  return records;
}

std::optional<ClosedStep> History::Recorded(uint64_t sequence) {
  std::vector<RankStep> records = Records(sequence);
  if (records.empty()) return std::nullopt;
  ClosedStep step = MergeRanks(roster(), std::move(records));
  if (step.relative && start()) step.step += start()->step_offset;
  if (!step.finished) step.step = StepBefore(step) + 1;
  return step;
}

int64_t History::StepBefore(const ClosedStep& step) {
  const std::optional<StepRow> before = StepAt(step.sequence - 1);
  return before ? before->step : step.step - 1;
}

}  // namespace gradwatch::daemon
