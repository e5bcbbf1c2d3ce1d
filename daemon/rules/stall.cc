// stall: a job that had started makes no progress. It is a warning after `stall_after`, and
// critical after four times that, so that a pause for a checkpoint is not critical.
#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

constexpr Setting kAfter{.key = "stall_after", .by_default = 120, .is_duration = true};

constexpr double kCriticalAfter = 4;
// Three heartbeats.
constexpr Seconds kSilent = 1.5;

// How far the culprits have come, for Origin::order. Of a job's nodes, the lowest holds it up.
constexpr uint32_t kOrderSilent = 0;
constexpr uint32_t kOrderSkipped = 1;
constexpr uint32_t kOrderBetweenSteps = 2;  // Plus the observations made in the step.
constexpr uint32_t kOrderInVote = UINT32_MAX;

struct Culprits {
  std::vector<const Rank*> ranks;
  Phase phase = Phase::kUnknown;
  const char* doing = "";
  uint32_t order = 0;
  bool may_wait = false;  // They are where a rank waits for its peers.
};

Heartbeat BeatOf(const Rank* rank) { return rank->heartbeat.value_or(Heartbeat{}); }

template <class Test>
std::vector<const Rank*> Those(const std::vector<const Rank*>& ranks, Test test) {
  std::vector<const Rank*> those;
  std::copy_if(ranks.begin(), ranks.end(), std::back_inserter(those), test);
  return those;
}

Culprits WhoIsWaitedFor(const std::vector<const Rank*>& ranks, bool is_part, Seconds now) {
  const auto silent = Those(ranks, [&](const Rank* r) { return now - r->last_heard > kSilent; });
  if (!silent.empty()) return {silent, Phase::kUnknown, "has stopped answering", kOrderSilent};

  const auto in_backward =
      Those(ranks, [](const Rank* r) { return BeatOf(r).stage == Stage::kBackward; });
  const auto skipped = Those(ranks, [](const Rank* r) {
    return BeatOf(r).stage == Stage::kVote && !BeatOf(r).saw_backward;
  });
  if (!skipped.empty() && (!in_backward.empty() || (is_part && skipped == ranks))) {
    return {skipped, Phase::kBackward,
            in_backward.empty() ? "ended the step without a backward pass"
                                : "ended the step without a backward pass, which the others are in",
            kOrderSkipped};
  }

  const auto voting = Those(ranks, [](const Rank* r) { return BeatOf(r).stage == Stage::kVote; });
  const auto past_the_vote = Those(ranks, [&](const Rank* r) {
    return !voting.empty() && std::ranges::all_of(voting, [&](const Rank* voter) {
      return BeatOf(r).sequence == BeatOf(voter).sequence && BeatOf(r).stage != Stage::kVote &&
             BeatOf(r).observations > BeatOf(voter).observations;
    });
  });
  if (!past_the_vote.empty() && past_the_vote.size() + voting.size() == ranks.size()) {
    return {past_the_vote, Phase::kUnknown,
            "has gone on to another pass without calling watch.step, in which the others wait",
            kOrderSkipped};
  }

  const auto position = [](const Rank* r) {
    return std::tuple(BeatOf(r).sequence, BeatOf(r).stage == Stage::kVote, BeatOf(r).observations);
  };
  const Rank* const last = *std::min_element(
      ranks.begin(), ranks.end(), [&](auto* a, auto* b) { return position(a) < position(b); });
  const auto behind = Those(ranks, [&](const Rank* r) { return position(r) == position(last); });
  const uint32_t order =
      kOrderBetweenSteps + std::min<uint32_t>(BeatOf(last).observations, kMaxTensors);
  switch (BeatOf(last).stage) {
    case Stage::kBetweenSteps:
      return {behind, Phase::kForward,
              "has not begun the forward pass; it may be waiting for data, saving a checkpoint, or "
              "in the optimizer",
              order};
    case Stage::kForward:
      return {behind, Phase::kForward, "is in the forward pass, or has not begun the backward pass",
              order, true};
    case Stage::kBackward:
      return {behind, Phase::kBackward, "is in the backward pass, or has not reached watch.step",
              order, true};
    default:
      return {behind, Phase::kUnknown, "is waiting for other ranks in watch.step", kOrderInVote,
              true};
  }
}

class StallRule final : public Rule {
 public:
  explicit StallRule(const Settings& settings) : stall_after_(settings[kAfter]) {}

  std::string_view name() const override { return "stall"; }

  Answer CheckTime(const Roster& roster, const std::optional<StepRow>& latest,
                   Seconds now) override {
    std::vector<const Rank*> ranks;
    bool moved = false;
    bool paused = false;
    bool cut_short = false;
    Seconds idle = std::numeric_limits<Seconds>::infinity();
    for (const auto& [number, rank] : roster.ranks()) {
      if (rank.crash() != nullptr)
        return Unknown{};  // A job that dies of a stall has not recovered.
      if (rank.goodbye) {
        cut_short |= !rank.goodbye->clean();
        continue;
      }
      // The rank_lost rule reports a rank that has gone.
      if (rank.stream == 0 || rank.Lost(now)) return Unknown{};
      moved |= rank.moved_since_reset;
      paused |= BeatOf(&rank).paused;
      ranks.push_back(&rank);
      idle = std::min(idle, now - rank.last_progress);
    }
    if (ranks.empty()) return cut_short ? Answer(Unknown{}) : Clear{};
    if (!latest || paused) return Clear{};
    if (idle < stall_after_) {
      // A rank whose wait has timed out moves too, so the stall ends only when all ranks have
      // moved.
      const bool all_moved = std::ranges::all_of(
          ranks, [&](const Rank* rank) { return rank->last_progress > found_at_; });
      if (!moved || !all_moved) return Unknown{};
      found_at_ = kNever;
      return Clear{};
    }
    found_at_ = now;
    const bool critical = idle >= kCriticalAfter * stall_after_;

    const Culprits culprits = WhoIsWaitedFor(ranks, roster.is_part(), now);
    Finding finding{
        .kind = IncidentKind::kStall,
        .severity = critical ? Severity::kCritical : Severity::kWarning,
        .first = PointAfter(latest),
        .before = PointOf(latest),
        .origin = {.phase = culprits.phase, .order = culprits.order},
        .began = absl::StrCat("every rank on ", ranks.front()->host, " ", culprits.doing),
        // The evidence gives the limit, not the idle time, or the incident would change, and be
        // stored again, at every tick.
        .evidence = absl::StrCat("no progress for more than ",
                                 Number(stall_after_ * (critical ? kCriticalAfter : 1)), " s"),
        .advice =
            "take a stack trace of that rank, as with py-spy; if the rank is saving or evaluating, "
            "put that code in `with watch.paused():`"};
    // A whole node may hold up the others.
    if (culprits.ranks.size() < ranks.size() ||
        (roster.is_part() ? !culprits.may_wait : ranks.size() == 1)) {
      for (const Rank* rank : culprits.ranks) finding.origin.ranks.push_back(rank->number);
      finding.origin.host = culprits.ranks.front()->host;
      finding.began = absl::StrCat(RankList(finding.origin.ranks), " on ", finding.origin.host, " ",
                                   culprits.doing);
    }
    return finding;
  }

 private:
  static constexpr Seconds kNever = -std::numeric_limits<Seconds>::infinity();

  const double stall_after_;
  Seconds found_at_ = kNever;  // The last time that the job was seen stalled.
};

}  // namespace

RuleEntry StallEntry() { return {Make<StallRule>, {kAfter}}; }

}  // namespace gradwatch::daemon
