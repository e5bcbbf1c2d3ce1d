#include "daemon/live/job.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace gradwatch::daemon {

void Job::Totals::Add(const Attempt& attempt) {
  steps += attempt.row().steps;
  overflow_steps += attempt.row().overflow_steps;
  partial_steps += attempt.partial_steps();
  for (const auto& [number, rank] : attempt.roster().ranks()) dropped += rank.dropped;
}

Attempt& Job::Add(std::unique_ptr<Attempt> attempt) {
  // An attempt that comes back from the store does not become the latest.
  const int64_t id = attempt->row().id;
  const auto later =
      std::ranges::find_if(attempts_, [&](auto& other) { return id != 0 && other->row().id > id; });
  return **attempts_.insert(later, std::move(attempt));
}

void Job::Forget(const std::function<bool(const Attempt&)>& unwanted) {
  std::erase_if(attempts_, [&](const std::unique_ptr<Attempt>& attempt) {
    if (!unwanted(*attempt)) return false;
    forgotten_.Add(*attempt);
    return true;
  });
}

const Attempt* Job::Find(const std::string& name) const {
  const auto found =
      std::ranges::find_if(attempts_, [&](const auto& each) { return each->row().name == name; });
  return found == attempts_.end() ? nullptr : found->get();
}

Job::Totals Job::totals() const {
  Totals totals = forgotten_;
  for (const auto& attempt : attempts_) totals.Add(*attempt);
  return totals;
}

std::vector<const Incident*> Job::ActiveIncidents(Seconds now) const {
  constexpr size_t kAttemptsApart = 4;
  std::map<std::tuple<IncidentKind, Severity, size_t>, const Incident*> latest;
  size_t later = attempts_.size();
  for (const auto& attempt : attempts_) {
    const size_t age = std::min(--later, kAttemptsApart);
    for (size_t i = 0; i < attempt->incidents().size(); ++i) {
      const Incident& incident = attempt->incidents()[i];
      const std::optional<Seconds> changed = attempt->changed_at(i);
      if (incident.open || (changed && now - *changed < kIncidentHold)) {
        latest[{incident.kind, incident.severity,
                incident.severity == Severity::kCritical ? age : 0}] = &incident;
      }
    }
  }
  std::vector<const Incident*> active;
  active.reserve(latest.size());
  for (const auto& [sort, incident] : latest) active.push_back(incident);
  return active;
}

}  // namespace gradwatch::daemon
