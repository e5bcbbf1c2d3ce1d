#include "daemon/store/archive.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <filesystem>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/store/schema.h"

namespace gradwatch::daemon {
namespace {

namespace fs = std::filesystem;

absl::Status InStore(const std::string& path, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("cannot read ", path, ": ", status.message())};
}

bool SameEpisode(const Incident& a, const Incident& b) {
  // Ranks that die together may have delivered different steps last.
  constexpr double kLostTogether = 120;
  if (a.rule != b.rule) return false;
  return (a.first.sequence <= b.last.sequence && b.first.sequence <= a.last.sequence) ||
         (InfoOf(a.kind).claim == Claim::kFirstToRaise &&
          std::fabs(a.time - b.time) < kLostTogether);
}

// The node that knows most speaks for both.
void Absorb(Incident& into, Incident other) {
  const bool same_step = FamilyOf(into.kind) == Family::kNonFinite && into.first == other.first;
  const Origin origin = Combine(into.origin, other.origin);
  const auto standing = [&](const Incident& incident) {
    const uint64_t onset = FamilyOf(incident.kind) == Family::kHalt ? 0 : incident.first.sequence;
    return std::tuple(incident.severity, ~onset, -Precedence(incident));
  };
  if (standing(other) > standing(into)) std::swap(into, other);
  if (same_step) into.origin = origin;
  if (same_step && other.rerun && (!into.rerun || into.awaits_rerun())) into.rerun = other.rerun;
  if (other.last.sequence > into.last.sequence) {
    into.last = other.last;
    into.last_time = other.last_time;
    into.open = other.open;
    into.healed = other.healed;
  }
  // One node's ranks may have applied an update that another's skipped.
  if (other.harmful && !std::exchange(into.harmful, true)) {
    into.before = other.before;
    into.needs_restart = other.needs_restart;
    into.advice = other.advice;
  }
  into.other_ids.push_back(other.id);
  into.other_ids.insert(into.other_ids.end(), other.other_ids.begin(), other.other_ids.end());
}

// A launcher stops the other nodes' ranks, and their daemons cannot know why.
void DropRanksStoppedAfterCrash(std::vector<Incident>& incidents) {
  const auto crash = std::ranges::find_if(incidents, [](const Incident& incident) {
    return incident.kind == IncidentKind::kCrash && !incident.origin.ranks.empty();
  });
  const auto lost = std::ranges::find(incidents, IncidentKind::kRankLost, &Incident::kind);
  if (crash == incidents.end() || lost == incidents.end() || lost->time < crash->time) return;
  crash->other_ids.push_back(lost->id);
  crash->other_ids.insert(crash->other_ids.end(), lost->other_ids.begin(), lost->other_ids.end());
  incidents.erase(lost);
}

absl::Status FindStores(const std::string& folder, std::vector<Archive::Source>& sources) {
  std::error_code error;
  std::set<fs::path> candidates = {folder};
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    candidates.insert(entry.path());
  }
  if (error) return InStore("the data folder " + folder, absl::NotFoundError(error.message()));
  const size_t before = sources.size();
  for (const fs::path& candidate : candidates) {
    const fs::path path = fs::absolute(candidate / kStoreFile);
    if (fs::exists(path, error)) sources.push_back({path, [path] { return OpenFileSource(path); }});
  }
  if (sources.size() > before) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("there is no gradwatch data in ", folder,
                                          "; give --data the folder that the daemon used"));
}

}  // namespace

void History::AddPart(Reader& reader, const AttemptRow& row) {
  // A node that has not seen the end may only have been stopped before it.
  const End end = std::max(row_.end, row.end);
  if (parts_.empty() || row.steps > row_.steps) row_ = row;
  row_.end = end;
  parts_.push_back({&reader, row});
}

const Roster& History::roster() {
  if (!roster_) {
    roster_.emplace();
    for (const Part& part : parts_) part.reader->LoadRanks(part.row.id, *roster_);
  }
  return *roster_;
}

std::vector<Incident> History::Incidents() {
  std::vector<Incident> incidents = MergedIncidents();
  MarkSafeSteps(incidents, [this] { return ReadPast(); });
  NameCheckpoint(incidents, [this] { return SafeCheckpoints(); });
  return incidents;
}

std::optional<SafeStep> History::Safe() {
  return SafeStepOf(MergedIncidents(), [this] { return ReadPast(); });
}

std::vector<Checkpoint> History::Checkpoints() {
  std::vector<Checkpoint> all;
  // Every rank declares them, so a few nodes speak for all.
  constexpr size_t kNodes = 8;
  for (const Part& part : std::span(parts_).first(std::min(parts_.size(), kNodes))) {
    const std::vector<Checkpoint> own = part.reader->Checkpoints(part.row.id);
    all.insert(all.end(), own.begin(), own.end());
  }
  // A node that missed the last word on a path must not have it.
  if (parts_.size() > 1) std::ranges::stable_sort(all, {}, &Checkpoint::step);
  return all;
}

std::vector<Checkpoint> History::SafeCheckpoints() {
  std::vector<Saves> saves;
  for (History* one = this; one != nullptr && saves.size() <= Past::kMaxAttempts;
       one = one->earlier_) {
    const Part& part = one->parts_.front();
    saves.push_back(
        Saves::Of(one->Checkpoints(), one->MergedIncidents(), part.reader->FirstStep(part.row.id)));
  }
  std::ranges::reverse(saves);
  std::vector<Checkpoint> later;
  for (History* one = later_; one != nullptr; one = one->later_) {
    const std::vector<Checkpoint> own = one->Checkpoints();
    later.insert(later.end(), own.begin(), own.end());
  }
  return daemon::SafeCheckpoints(saves, later);
}

Reader::Hashes History::Hashes(uint64_t sequence) {
  Reader::Hashes hashes;
  for (const Part& part : parts_) part.reader->LoadHashes(part.row.id, sequence, hashes);
  return hashes;
}

Past History::ReadPast() {
  std::deque<History*> earlier;
  for (History* one = earlier_; one != nullptr && earlier.size() < Past::kMaxAttempts;
       one = one->earlier_) {
    earlier.push_front(one);
  }
  Past past;
  for (History* const one : earlier) past.Add(one->MergedIncidents());
  return past;
}

void History::ReadIncidents() {
  for (; parts_read_ < parts_.size(); ++parts_read_) {
    const Part& part = parts_[parts_read_];
    const auto others = static_cast<ptrdiff_t>(incidents_.size());
    for (Incident& incident : part.reader->Incidents(part.row)) {
      if (!incident_ids_.insert(incident.id).second) continue;  // From a copy of a store.
      for (const uint32_t rank : incident.origin.ranks) part_of_rank_.emplace(rank, parts_read_);
      const auto same =
          std::find_if(incidents_.begin(), incidents_.begin() + others,
                       [&](const Incident& other) { return SameEpisode(incident, other); });
      if (same == incidents_.begin() + others) {
        incidents_.push_back(std::move(incident));
      } else {
        Absorb(*same, std::move(incident));
      }
    }
  }
}

// A daemon closes an attempt's incidents when the next one begins, but only if that reports to it.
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
  if (parts_.size() <= kFewestNodes) return *this;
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
    for (const size_t part : chosen) sample->parts_.push_back(parts_[part]);
  }
  return *sample;
}

std::vector<Incident> History::MergedIncidents() {
  ReadIncidents();
  std::vector<Incident> merged = incidents_;
  if (superseded_) {
    for (Incident& incident : merged) incident.open = false;
  }
  DropRanksStoppedAfterCrash(merged);
  std::stable_sort(merged.begin(), merged.end(), [](const Incident& a, const Incident& b) {
    return a.first.sequence < b.first.sequence;
  });
  return merged;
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
      if (step.sequence > last) return;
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
  if (!step.finished) step.step = StepBefore(step) + 1;
  return step;
}

int64_t History::StepBefore(const ClosedStep& step) {
  for (const Part& part : parts_) {
    const std::vector<StepRow> rows = part.reader->Steps(part.row.id, step.sequence - 1, 1);
    if (!rows.empty() && rows.front().sequence + 1 == step.sequence) return rows.front().step;
  }
  return step.step - 1;
}

absl::StatusOr<std::unique_ptr<Archive>> Archive::Open(const std::vector<std::string>& folders,
                                                       const std::vector<Source>& others) {
  std::vector<Source> sources;
  for (const std::string& folder : folders) GW_RETURN_IF_ERROR(FindStores(folder, sources));
  sources.insert(sources.end(), others.begin(), others.end());
  auto archive = std::make_unique<Archive>();
  // Or each store would have to be opened again for each attempt.
  const bool with_incidents = sources.size() > archive->pool_.max_open();
  for (const Source& source : sources) GW_RETURN_IF_ERROR(archive->Add(source, with_incidents));
  archive->Order();
  return archive;
}

absl::Status Archive::Add(const Source& source, bool with_incidents) {
  Reader& reader =
      *readers_.emplace_back(source.name, std::make_unique<Reader>(pool_.Add(source.open))).second;
  History* previous = nullptr;
  for (const AttemptRow& row : reader.Attempts()) {
    History*& history = by_name_[{row.job, row.name}];
    if (history == nullptr) history = attempts_.emplace_back(std::make_unique<History>()).get();
    history->AddPart(reader, row);
    if (with_incidents) history->ReadIncidents();
    if (previous != nullptr) history->stored_after_.push_back(previous);
    previous = history;
  }
  return InStore(source.name, reader.TakeStatus());
}

void Archive::Order() {
  std::ranges::stable_sort(attempts_, {}, [](const auto& each) { return each->row().started; });
  // Depth first, so that each comes after all that any store has before it.
  std::set<const History*> met;
  std::map<const History*, size_t> places;
  for (const auto& history : attempts_) {
    if (!met.insert(history.get()).second) continue;
    for (std::vector<History*> path = {history.get()}; !path.empty();) {
      std::vector<History*>& before = path.back()->stored_after_;
      if (before.empty()) {
        places.emplace(path.back(), places.size());
        path.pop_back();
        continue;
      }
      if (met.insert(before.back()).second) path.push_back(before.back());
      before.pop_back();
    }
  }
  std::ranges::sort(attempts_, {}, [&](const auto& each) { return places.at(each.get()); });

  std::map<std::string_view, History*> latest;
  for (const auto& history : attempts_) {
    if (History* const previous = std::exchange(latest[history->row().job], history.get())) {
      previous->NoteNextAttempt(*history);
      previous->later_ = history.get();
      history->earlier_ = previous->row().next_sequence > 0 ? previous : previous->earlier_;
    }
  }
}

absl::Status Archive::TakeStatus() {
  absl::Status status;
  for (const auto& [path, reader] : readers_) status.Update(InStore(path, reader->TakeStatus()));
  return status;
}

}  // namespace gradwatch::daemon
