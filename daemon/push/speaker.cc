#include "daemon/push/speaker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "daemon/archive/keys.h"

namespace gradwatch::daemon {
namespace {

constexpr char kMark[] = "0_";  // Marks come before claims in a listing.
constexpr size_t kCandidates = 4;

// Whether the incident follows from the loss, the norm or the scale, which are the same on all
// nodes.
bool IsJobWide(const Incident& incident) {
  const Family family = FamilyOf(incident.kind);
  return family == Family::kInstability || family == Family::kIdle ||
         incident.kind == IncidentKind::kLossScaleCollapse;
}

bool SpeaksOfOverflow(const Incident& incident, bool leads, bool has_unheard_peers) {
  constexpr uint32_t kRanksOfNode = 8;
  const Origin& origin = incident.origin;
  const bool is_voted = incident.rule == "overflow" && origin.voters > 0 &&
                        (origin.job_holders > 0 || origin.basis != Basis::kParameter);
  if (!is_voted) return true;
  const bool is_everywhere = origin.job_holders == 0 || origin.job_holders >= origin.voters ||
                             origin.job_holders > kRanksOfNode;
  return is_everywhere ? leads : origin.holders > 0 || (leads && has_unheard_peers);
}

bool SpeaksOfCrash(const Incident& incident, const Roster& roster, bool leads, bool is_last) {
  bool any_crashed = false;
  bool all_know = true;
  bool all_clean = true;
  for (const auto& [number, rank] : roster.ranks()) {
    all_clean &= rank.goodbye && rank.goodbye->clean();
    if (rank.crash() == nullptr) continue;
    if (rank.crash()->first == true) return true;
    any_crashed = true;
    all_know &= rank.crash()->first.has_value();
  }
  if (!any_crashed) return leads || all_clean;
  // The job's store is on the first node, which may be the one that has gone.
  return !all_know && (!incident.origin.ranks.empty() || is_last);
}

// Alike on the nodes that see one failure.
std::string EpisodeOf(const Incident& incident) {
  constexpr int64_t kStepsOfWarning = 1000;
  const std::string kind(NameOf(incident.kind));
  if (incident.ends_job()) return "end";
  if (FamilyOf(incident.kind) == Family::kNonFinite || IsJobWide(incident)) {
    return absl::StrCat(incident.rule, "_", incident.first.sequence);
  }
  // Each node finds the other kinds of incident in its own tensors, and at a step of its own.
  const int64_t width = incident.kind == IncidentKind::kStall ? 10 : kStepsOfWarning;
  return absl::StrCat(kind, "_", incident.raised.sequence / width * width);
}

}  // namespace

bool SpeaksAlone(const Incident& incident, const Attempt& attempt) {
  const Roster& roster = attempt.roster();
  if (!attempt.has_other_nodes()) return true;
  const bool is_last = roster.ranks().contains(attempt.row().world_size - 1);
  // Ranks that vote among only some of the job's ranks have no rank 0 to rely on.
  const bool leads = roster.ranks().contains(0) || attempt.votes_in_part() ||
                     (is_last && attempt.has_unheard_peers());
  if (FamilyOf(incident.kind) == Family::kNonFinite) {
    return SpeaksOfOverflow(incident, leads, attempt.has_unheard_peers());
  }
  switch (incident.kind) {
    case IncidentKind::kCrash:
      return SpeaksOfCrash(incident, roster, leads, is_last);
    case IncidentKind::kRankLost:
      return leads || incident.severity == Severity::kCritical;
    case IncidentKind::kStall:
      return leads || !incident.origin.ranks.empty();
    default:
      return leads || !IsJobWide(incident);
  }
}

Election::Election(const Incident& incident, const Attempt& attempt, bool has_listeners)
    : folder_(absl::StrCat(FolderOf(attempt.row()), "/claims/", EpisodeOf(incident))),
      node_(NodeOf(attempt.row())),
      severity_(incident.severity == Severity::kCritical ? "0" : "1"),
      claim_(absl::StrFormat("1_%s_%d_%018d_%d_%s", severity_, !has_listeners,
                             WholePrecedence(incident), !attempt.roster().ranks().contains(0),
                             node_)),
      // The node of a rank that was killed is the last to find out.
      pause_(incident.ends_job() && incident.origin.ranks.empty() ? Rank::kLostAfterClose + 1.5
                                                                  : 2) {}

// Whether another node has reported the incident, at this severity or a higher one.
bool Election::IsReported(const std::vector<std::string>& names) const {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return name.starts_with(kMark) && name.substr(2, 1) <= severity_ && !name.ends_with(node_);
  });
}

absl::StatusOr<Election::Result> Election::Go(Bucket& bucket) {
  constexpr Seconds kForBetter = 6;
  auto names = bucket.List(folder_, 4 * kCandidates);
  if (!names.ok()) return names.status();
  if (IsReported(*names)) return Result::kLost;
  const auto better = static_cast<size_t>(std::ranges::count_if(
      *names, [&](const std::string& name) { return !name.starts_with(kMark) && name < claim_; }));
  if (better >= kCandidates) return Result::kLost;
  if (round_++ == 0) {
    GW_RETURN_IF_ERROR(bucket.Put(folder_ + "/" + claim_, ""));
    return Result::kOpen;
  }
  pause_ = kForBetter;
  if (better + 1 >= round_) return Result::kBeaten;
  GW_RETURN_IF_ERROR(bucket.Put(absl::StrCat(folder_, "/", kMark, severity_, "_", node_), ""));
  return Result::kWon;
}

}  // namespace gradwatch::daemon
