// The part of a History that makes one story of its nodes' incidents, and knows whose is missing.
#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/incidents/spikes.h"
#include "daemon/incidents/wording.h"
#include "daemon/store/history.h"

namespace gradwatch::daemon {
namespace {

constexpr double kHeardTogether = AttemptRow::kHeardTogether;

bool SameEpisode(const Incident& a, const Incident& b) {
  // Ranks that die together may have delivered different steps last.
  constexpr double kLostTogether = 120;
  if (a.rule != b.rule) return false;
  return (a.first.sequence <= b.last.sequence && b.first.sequence <= a.last.sequence) ||
         (a.ends_job() && std::fabs(a.time - b.time) < kLostTogether);
}

// The node that knows most speaks for both.
void Absorb(Incident& into, Incident other) {
  const bool same_step = FamilyOf(into.kind) == Family::kNonFinite && into.first == other.first;
  const Origin origin = Combine(into.origin, other.origin);
  const auto standing = [&](const Incident& incident) {
    const int64_t onset = FamilyOf(incident.kind) == Family::kHalt ? 0 : incident.first.sequence;
    return std::tuple(incident.severity, -onset, -Precedence(incident));
  };
  if (standing(other) > standing(into)) std::swap(into, other);
  if (same_step) into.origin = origin;
  for (const Spike& spike : other.origins) AddSpike(into, spike);
  if (into.kind == IncidentKind::kCrash && !other.origin.ranks.empty() &&
      into.evidence == other.evidence && !into.began.ends_with(kRaisedByOthers)) {
    into.began += kRaisedByOthers;
  }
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
  if (into.continues.empty()) into.continues = other.continues;
  if (!into.HasId(other.id)) into.other_ids.push_back(other.id);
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

// The nodes that were left unread have heard their ranks, and found the same.
void SpeakFor(std::span<const uint32_t> peers, Origin& origin) {
  if (peers.empty() || origin.heard == 0) return;
  if (origin.holders == origin.heard) origin.holders += peers.size();
  origin.heard += peers.size();
  if (origin.basis != Basis::kReduced) return;
  origin.ranks.insert(origin.ranks.end(), peers.begin(), peers.end());
  std::ranges::sort(origin.ranks);
}

template <class Parts>
std::vector<uint32_t> RanksIn(const Parts& parts) {
  std::set<uint32_t> ranks;
  for (const auto* part : parts) ranks.insert(part->ranks.begin(), part->ranks.end());
  return {ranks.begin(), ranks.end()};
}

// "ranks 8-15 on node-1".
template <class Parts>
std::string Who(const Parts& parts) {
  const std::vector<uint32_t> ranks = RanksIn(parts);
  const bool one_host = parts.size() == 1 && parts.front()->peers.empty();
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", RankRanges(ranks), " on ",
                      parts.front()->host, one_host ? "" : " and other nodes");
}

}  // namespace

void History::ReadIncidents() {
  for (; parts_read_ < parts_.size(); ++parts_read_) {
    Part& part = parts_[parts_read_];
    Roster own;
    part.reader->LoadRanks(part.row.id, own, Reader::Catalogs::kWithout);
    part.ranks = part.peers;
    for (const auto& [number, rank] : own.ranks()) {
      part.ranks.push_back(number);
      part.host = rank.host;
    }
    const auto others = static_cast<ptrdiff_t>(incidents_.size());
    for (Incident& incident : part.reader->Incidents(part.row)) {
      if (incident.ends_job() && !incident.healed) part.saw_job_die = incident.time;
      if (!incident_ids_.emplace(part.row.node, incident.id).second) continue;  // From a copy.
      for (const uint32_t rank : incident.origin.ranks) part_of_rank_.emplace(rank, parts_read_);
      SpeakFor(part.peers, incident.origin);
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

std::vector<Incident> History::MergedIncidents() {
  ReadIncidents();
  std::vector<Incident> merged = incidents_;
  if (superseded_) {
    for (Incident& incident : merged) incident.open = false;
  }
  DropRanksStoppedAfterCrash(merged);
  BlameSilence(merged);
  std::stable_sort(merged.begin(), merged.end(), [](const Incident& a, const Incident& b) {
    return a.first.sequence < b.first.sequence;
  });
  return merged;
}

std::vector<const History::Part*> History::SilentParts() {
  ReadIncidents();
  const auto is_over = [](const Part& part) { return part.row.ended() || part.saw_job_die > 0; };
  // A node that is alive is heard again soon after the others have ended.
  double lately = 0;
  for (const Part& part : parts_) {
    const double heard = std::max(part.row.updated, part.saw_job_die);
    lately = std::max(lately, is_over(part) ? heard : heard - kHeardTogether);
  }
  const bool any_runs = std::ranges::any_of(
      parts_, [&](const Part& part) { return is_over(part) || !part.row.unheard(); });
  std::vector<const Part*> silent;
  for (const Part& part : parts_) {
    if (is_over(part) || part.ranks.empty()) continue;
    if (part.row.updated < lately || (any_runs && part.row.unheard())) silent.push_back(&part);
  }
  return silent;
}

// When a node dies, only the other nodes' daemons are left to report, and they see only their own
// ranks end. This puts the blame on the silent node.
void History::BlameSilence(std::vector<Incident>& incidents) {
  const auto is_own_crash = [](const Incident& each) {
    return each.kind == IncidentKind::kCrash && !each.origin.ranks.empty();
  };
  if (parts_.size() < 2 || std::ranges::none_of(incidents, &Incident::ends_job) ||
      std::ranges::any_of(incidents, is_own_crash)) {
    return;
  }
  std::vector<const Part*> silent = SilentParts();
  const std::optional<StepRow> last = silent.empty() ? std::nullopt : LastStep();
  // The job has outlived a daemon that fell silent long before its last step.
  std::erase_if(silent, [&](const Part* part) {
    return last && part->row.updated < last->time - kHeardTogether;
  });
  if (silent.empty()) return;
  for (Incident& each : incidents) {
    if (!each.ends_job() || each.healed) continue;
    // A rank that was lost while others on its node lived on was not stopped by a launcher.
    if (!each.origin.ranks.empty() &&
        each.origin.ranks.size() < parts_[part_of_rank_.at(each.origin.ranks[0])].row.local_ranks) {
      continue;
    }
    const Part& first = *silent.front();
    const std::vector<uint32_t> ranks = RanksIn(silent);
    const std::string who = absl::StrCat(Who(silent), ", last heard at ", Date(first.row.updated));
    // Until their daemons are known to have gone, those nodes may only be waiting in a collective.
    const bool have_gone =
        std::ranges::all_of(silent, [](const Part* part) { return part->row.unheard(); });
    const bool were_missed = each.origin.ranks.empty() && 2 * ranks.size() <= row_.world_size;
    if (have_gone || were_missed) {
      each.began = "most likely with the loss of " + who + "; the other ranks ended after that";
      each.advice = "once you know what became of " + first.host;
    } else if (!each.origin.ranks.empty()) {
      each.began = absl::StrCat("with the end of ", each.began, ", or before it with ", who);
    }
    if (have_gone) each.origin = {ranks, first.host};
  }
}

std::vector<uint32_t> History::ranks() {
  ReadIncidents();
  std::vector<const Part*> all;
  all.reserve(parts_.size());
  for (const Part& part : parts_) all.push_back(&part);
  return RanksIn(all);
}

std::string History::WhichPart() {
  const std::vector<uint32_t> covered = ranks();
  const bool is_whole = covered.size() >= row_.world_size;
  std::vector<std::string> sentences;
  if (!is_whole || parts_.size() > 1 || !parts_.front().peers.empty()) {
    sentences.push_back(absl::StrCat("Covers ", Coverage(covered, row_.world_size), "."));
  }
  if (const std::vector<const Part*> silent = SilentParts(); !silent.empty()) {
    sentences.push_back(absl::StrCat("Nothing has come from ", Who(silent), " since ",
                                     Date(silent[0]->row.updated), "."));
  }
  if (!row_.ended() && !row_.unheard() && std::ranges::all_of(parts_, &Part::archived)) {
    sentences.push_back(absl::StrCat("The archive has nothing after ", Date(row_.updated), "."));
  }
  return absl::StrJoin(sentences, " ");
}

bool History::HearsFirstRank() {
  ReadIncidents();
  return std::ranges::any_of(parts_, [&](const Part& part) {
    return std::ranges::count(part.ranks, 0) > 0 &&
           (part.row.ended() || part.row.updated >= row_.updated - kHeardTogether);
  });
}

std::optional<int64_t> History::SavedElsewhere() {
  if (!saves().empty() || HearsFirstRank()) return std::nullopt;
  // Every rank reads its weights after any rank's checkpoint, and also at the end.
  const std::vector<Point> points = Points(kMaxCheckpoints);
  const std::optional<StepRow> last = LastStep();
  if (points.empty() ||
      (row_.end != End::kClean && last && points.back().sequence == last->sequence)) {
    return std::nullopt;
  }
  return points.back().sequence;
}

}  // namespace gradwatch::daemon
