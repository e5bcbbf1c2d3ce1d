// unwatched (warning): some rank is training, and gradwatch does not see all of it. It never
// clears, since what was missed stays unknown.
#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// A rank may be slow to connect.
constexpr int kStepsWithoutRank = 3;

std::string ReasonOf(const Rank& rank) {
  if (rank.goodbye && !rank.goodbye->error.empty()) {
    return absl::StrCat("collection has stopped (", rank.goodbye->error, ")");
  }
  return rank.heartbeat ? rank.heartbeat->unwatched : "";
}

class UnwatchedRule final : public Rule {
 public:
  std::string_view name() const override { return "unwatched"; }
  bool inherits() const override { return false; }

  // A rank that never started to collect only shows in the vote.
  Answer Check(const ClosedStep& step) override {
    if (step.vote) without_rank_ = step.partial && step.vote->unchecked > 0 ? without_rank_ + 1 : 0;
    return Unknown{};
  }

  Answer CheckTime(const Roster& roster, const std::optional<StepRow>& latest,
                   Seconds /*now*/) override {
    if (!finding_) finding_ = Find(roster, latest);
    return finding_ ? Answer(*finding_) : Unknown{};
  }

 private:
  std::optional<Finding> Find(const Roster& roster, const std::optional<StepRow>& latest) const {
    Finding finding{.kind = IncidentKind::kUnwatched,
                    .severity = Severity::kWarning,
                    .first = PointAfter(latest),
                    .before = PointOf(latest),
                    .advice =
                        "training goes on, but gradwatch may miss trouble from here on; the "
                        "job's log has a line that begins with `gradwatch:`"};
    for (const auto& [number, rank] : roster.ranks()) {
      if (ReasonOf(rank).empty()) continue;
      if (finding.origin.ranks.empty()) {
        finding.origin.host = rank.host;
        finding.evidence = ReasonOf(rank);
      }
      finding.origin.ranks.push_back(number);
    }
    if (!finding.origin.ranks.empty()) {
      finding.began = absl::StrCat(RankList(finding.origin.ranks), " on ", finding.origin.host);
      return finding;
    }
    if (without_rank_ < kStepsWithoutRank) return std::nullopt;
    finding.began = "on a rank that has never reported";
    finding.evidence = "it takes part in each step, but observes nothing";
    return finding;
  }

  int without_rank_ = 0;
  std::optional<Finding> finding_;
};

}  // namespace

RuleEntry UnwatchedEntry() { return {Make<UnwatchedRule>}; }

}  // namespace gradwatch::daemon
