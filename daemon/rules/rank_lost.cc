// rank_lost: ranks ended without a goodbye. It is critical, or a warning if all of several ranks
// ended together, as on preemption.
#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Seconds kTogether = 0.25;

class RankLostRule final : public Rule {
 public:
  std::string_view name() const override { return "rank_lost"; }

  Answer CheckTime(const Roster& roster, const std::optional<StepRow>& latest,
                   Seconds now) override {
    const Rank* first = nullptr;
    bool all_heard = true;
    for (const auto& [number, rank] : roster.ranks()) {
      all_heard &= rank.goodbye || (rank.stream != 0 && rank.heard_since_reset);
      if (rank.Lost(now) && (first == nullptr || rank.last_heard < first->last_heard))
        first = &rank;
    }
    if (first == nullptr) return all_heard ? Answer(Clear{}) : Unknown{};

    // A launcher stops the others when one rank raises.
    for (const auto& [number, rank] : roster.ranks()) {
      if (rank.crash() != nullptr && !rank.crash()->secondary &&
          rank.last_heard <= first->last_heard + kTogether) {
        return Unknown{};
      }
    }

    // Ranks that went later were most likely stopped because of the first ones.
    Finding finding{.kind = IncidentKind::kRankLost,
                    .first = PointAfter(latest),
                    .before = PointOf(latest),
                    .needs_restart = true,
                    .origin = {.host = first->host}};
    for (const auto& [number, rank] : roster.ranks()) {
      const bool gone = !rank.goodbye && (rank.stream == 0 || rank.Lost(now));
      if (gone && rank.last_heard <= first->last_heard + kTogether)
        finding.origin.ranks.push_back(number);
    }
    const size_t lost = finding.origin.ranks.size();
    finding.began = absl::StrCat(RankList(finding.origin.ranks), " on ", first->host);
    finding.severity = Severity::kWarning;
    if (lost > 1 && lost == roster.ranks().size()) {
      finding.evidence =
          "every rank here ended at once without closing its Watch: the job was stopped from "
          "outside, or one rank was killed and its launcher stopped the rest";
      finding.advice = "once the end of the job's log has shown which of the two happened";
    } else {
      finding.severity = Severity::kCritical;
      finding.evidence = "it ended without closing its Watch: it was killed, crashed or froze";
      finding.advice = "once you have read that host's kernel log for an OOM kill or a GPU error";
    }
    return finding;
  }
};

}  // namespace

RuleEntry RankLostEntry() { return {Make<RankLostRule>}; }

}  // namespace gradwatch::daemon
