#include "daemon/store/attempt_row.h"

#include <algorithm>

#include "base/clock.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {

bool AttemptRow::unheard() const {
  return !ended() && (writer == Writer::kGone || writer == Writer::kStopped ||
                      WallTime() - updated > 6 * kRenewedEvery);
}

bool AttemptRow::AddUnseen(std::string_view signal) {
  const std::string_view what = signal.substr(0, signal.find(": ") + 1);
  const auto is_it = [&](const std::string& known) { return known.starts_with(what); };
  if (unseen.size() == kMaxUnseen || std::ranges::any_of(unseen, is_it)) return false;
  unseen.emplace_back(signal);
  return true;
}

Verdict VerdictOf(const AttemptRow& attempt, std::span<const Incident> incidents) {
  return VerdictOf(incidents, attempt.next_sequence,
                   attempt.unheard() ? End::kUnheard : attempt.end);
}

std::string WhyUnheard(const AttemptRow& attempt, std::span<const Incident> incidents) {
  if (attempt.writer == Writer::kFromMemory) {
    return "The daemon's store has stopped, so steps are missing here; see the daemon's log.";
  }
  const bool seen_to_die = std::ranges::any_of(
      incidents, [](const Incident& each) { return !each.healed && each.ends_job(); });
  if (!attempt.unheard() || seen_to_die) return "";
  return "Last heard at " + Date(attempt.updated) +
         (attempt.writer == Writer::kStopped
              ? "; the store has stopped since. Ask its daemon, with --from."
              : "; what the job did after that is not known.");
}

}  // namespace gradwatch::daemon
