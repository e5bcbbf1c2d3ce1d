// stall: a job that had started makes no progress. It is a warning after `stall_after`, and
// critical after four times that, so that a pause for a checkpoint does not page.
#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/rules/rule.h"
#include "daemon/rules/wording.h"

namespace gradwatch::daemon {
namespace {

constexpr double kCriticalAfter = 4;
// Three heartbeats.
constexpr Seconds kSilent = 1.5;

struct Culprits {
  std::vector<const Rank*> ranks;
  Phase phase = Phase::kUnknown;
  const char* doing = "";
};

template <class Test>
std::vector<const Rank*> Those(const std::vector<const Rank*>& ranks, Test test) {
  std::vector<const Rank*> those;
  std::copy_if(ranks.begin(), ranks.end(), std::back_inserter(those), test);
  return those;
}

Culprits WhoIsWaitedFor(const std::vector<const Rank*>& ranks, Seconds now) {
  const auto silent = Those(ranks, [&](const Rank* r) { return now - r->last_heard > kSilent; });
  if (!silent.empty()) return {silent, Phase::kUnknown, "has stopped answering"};

  const auto in_backward =
      Those(ranks, [](const Rank* r) { return r->heartbeat.stage == Stage::kBackward; });
  const auto skipped = Those(ranks, [](const Rank* r) {
    return r->heartbeat.stage == Stage::kVote && !r->heartbeat.saw_backward;
  });
  if (!skipped.empty() && !in_backward.empty()) {
    return {skipped, Phase::kBackward,
            "ended the step without a backward pass, which the others are in"};
  }

  const auto position = [](const Rank* r) {
    return std::tuple(r->heartbeat.sequence, r->heartbeat.stage == Stage::kVote,
                      r->heartbeat.observations);
  };
  const Rank* const last = *std::min_element(
      ranks.begin(), ranks.end(), [&](auto* a, auto* b) { return position(a) < position(b); });
  Culprits culprits{Those(ranks, [&](const Rank* r) { return position(r) == position(last); })};
  switch (last->heartbeat.stage) {
    case Stage::kBetweenSteps:
      return {culprits.ranks, Phase::kForward,
              "has not begun forward: data, a checkpoint or the optimizer"};
    case Stage::kForward:
      return {culprits.ranks, Phase::kForward, "is in forward, or has not begun backward"};
    case Stage::kBackward:
      return {culprits.ranks, Phase::kBackward, "is in backward, or has not ended the step"};
    default:
      return {culprits.ranks, Phase::kUnknown, "is in the vote"};
  }
}

class StallRule final : public Rule {
 public:
  using Rule::Rule;
  std::string_view name() const override { return "stall"; }
  bool timed() const override { return true; }

  std::optional<Finding> CheckTime(const Roster& roster, const std::optional<StepRow>& latest,
                                   Seconds now) override {
    std::vector<const Rank*> ranks;
    Seconds idle = std::numeric_limits<Seconds>::infinity();
    for (const auto& [number, rank] : roster.ranks()) {
      if (rank.goodbye) continue;
      if (rank.stream == 0 || rank.Lost(now)) return std::nullopt;  // That is another incident.
      ranks.push_back(&rank);
      idle = std::min(idle, now - rank.last_progress);
    }
    if (!latest || ranks.empty() || idle < settings_.stall_after) return std::nullopt;

    const Culprits culprits = WhoIsWaitedFor(ranks, now);
    Finding finding{
        .kind = IncidentKind::kStall,
        .severity = idle >= kCriticalAfter * settings_.stall_after ? Severity::kCritical
                                                                   : Severity::kWarning,
        .first = {latest->sequence + 1, latest->step + 1},
        .last_clean_step = latest->step,
        .origin = {.phase = culprits.phase},
        .began = absl::StrCat("every rank here ", culprits.doing),
        // In whole multiples, or the incident would change, and be stored again, at every tick.
        .evidence = absl::StrCat(
            "no progress for more than ",
            Number(std::floor(idle / settings_.stall_after) * settings_.stall_after), " s"),
        .next = "if it is not writing a checkpoint, take a stack trace there: py-spy dump"};
    if (culprits.ranks.size() < ranks.size() || ranks.size() == 1) {
      for (const Rank* rank : culprits.ranks) finding.origin.ranks.push_back(rank->number);
      finding.origin.host = culprits.ranks.front()->host;
      finding.began = absl::StrCat(RankList(finding.origin.ranks), " on ", finding.origin.host, " ",
                                   culprits.doing);
    }
    return finding;
  }
};

}  // namespace

std::unique_ptr<Rule> MakeStallRule(const Settings& settings) {
  return std::make_unique<StallRule>(settings);
}

}  // namespace gradwatch::daemon
