// crash (critical): a rank ended by an exception, or the command under `gradwatch run` failed.
#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "daemon/incidents/wording.h"
#include "daemon/rules/rules.h"

namespace gradwatch::daemon {
namespace {

// How long to wait for a better cause: an earlier exception, or a rank that was killed.
constexpr Seconds kForEarlier = 1;
constexpr Seconds kForKilled = Rank::kLostAfterClose + 1;

const Rank* FirstToCrash(const Roster& roster) {
  const auto order = [](const Rank& r) {
    return std::tuple(r.crash()->secondary, r.crash()->time);
  };
  const Rank* first = nullptr;
  for (const auto& [number, rank] : roster.ranks()) {
    if (rank.crash() != nullptr && (first == nullptr || order(rank) < order(*first))) first = &rank;
  }
  return first;
}

class CrashRule final : public Rule {
 public:
  std::string_view name() const override { return "crash"; }

  Answer CheckTime(const Roster& roster, const std::optional<StepRow>& latest,
                   Seconds now) override {
    const Launch& launch = roster.launch();
    Finding finding{.kind = IncidentKind::kCrash,
                    .severity = Severity::kCritical,
                    .first = PointAfter(latest),
                    .before = PointOf(latest),
                    .needs_restart = true};
    const Rank* const rank = FirstToCrash(roster);
    const bool secondary = rank != nullptr && rank->crash()->secondary;
    const auto any = [&](auto test) {
      return std::ranges::any_of(roster.ranks(), [&](auto& entry) { return test(entry.second); });
    };
    const bool follows_loss = secondary && any([&](const Rank& other) { return other.Lost(now); });

    if (rank == nullptr || follows_loss) {
      if (launch.failure.empty() || launch.told_to_stop) return Unknown{};
      finding.began =
          "in the command that `gradwatch run` started; no rank reported an exception of its own";
      finding.evidence = "the command " + launch.failure;
      finding.advice = "once you have found the cause at the end of the job's log";
      return finding;
    }
    const bool all_left = !any([](const Rank& other) { return !other.goodbye; });
    if (!all_left && now - rank->last_heard < (secondary ? kForKilled : kForEarlier)) {
      return Unknown{};
    }
    if (launch.told_to_stop) return Unknown{};  // Trainers answer a signal with an exception.

    // The crashed rank's last steps may still be waiting for other ranks' records.
    const int64_t sequence = std::max<int64_t>(rank->crash()->sequence, finding.first.sequence);
    finding.first = {sequence, finding.first.step + sequence - finding.first.sequence};
    const std::string who = absl::StrCat("rank ", rank->number, " on ", rank->host);
    if (secondary) {
      finding.began = "unknown: a collective failed, so another rank has gone or hung";
      finding.evidence = absl::StrCat(who, " saw ", rank->crash()->error);
      finding.advice = "once you have found that rank, in the other incidents or the job's log";
    } else {
      const auto raised_the_same = [&](const Rank& other) {
        return &other != rank && other.crash() && other.crash()->error == rank->crash()->error;
      };
      finding.origin = {.ranks = {rank->number}, .host = rank->host};
      const auto was_first = [](const Rank& each) {
        return each.crash() && !each.crash()->secondary && each.crash()->first != false;
      };
      finding.origin.order = any(was_first) ? 0 : 1;
      finding.began = absl::StrCat(who, roster.ranks().size() > 1 ? ", the first to fail" : "",
                                   any(raised_the_same) ? kRaisedByOthers : "");
      finding.evidence = rank->crash()->error;
      finding.advice = "once you have fixed the cause; that rank's log has the traceback";
    }
    return finding;
  }
};

}  // namespace

RuleEntry CrashEntry() { return {Make<CrashRule>}; }

}  // namespace gradwatch::daemon
