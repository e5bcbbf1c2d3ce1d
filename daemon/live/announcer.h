#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "daemon/incidents/incident.h"

namespace gradwatch::daemon {

// Picks the warnings and critical incidents to tell people of: once, and again if they escalate or
// become a series. Stream threads note them and the main thread tells, so a blocked terminal never
// holds up ingest.
class Announcer {
 public:
  // Long enough, in a fast job, for the next step to say whether the update was applied.
  static constexpr Seconds kSettle = 0.5;
  // The extra wait for a rerun, or for a look at the checkpoint.
  static constexpr Seconds kForRerun = 5;
  static constexpr size_t kMaxKnown = 10'000;

  // In a backlog, an incident may be over by the time that it is new.
  void Note(const Incident& incident, bool is_new, Seconds now) {
    const std::lock_guard lock(mutex_);
    if (const auto due = due_.find(incident.id); due != due_.end()) {
      due->second.incident = incident;
    } else if (const auto said = said_.find(incident.id);
               (incident.open || is_new) && !WasToldBefore(incident) && due_.size() < kMaxKnown &&
               incident.severity > (said == said_.end() ? Severity::kInfo : said->second)) {
      due_.emplace(incident.id, Due{incident, now + kSettle});
    }
    if (incident.healed && incident.severity != Severity::kInfo && healed_.size() < kMaxKnown) {
      healed_.push_back(incident);
    }
    if (!incident.open && !incident.recurs()) said_.erase(incident.id);
  }

  bool IsDue(const Incident& incident) {
    const std::lock_guard lock(mutex_);
    return due_.contains(incident.id);
  }

  // The warnings and critical incidents that have healed since the last call.
  std::vector<Incident> TakeHealed() {
    const std::lock_guard lock(mutex_);
    return std::exchange(healed_, {});
  }

  void PutBack(Incident healed) {
    const std::lock_guard lock(mutex_);
    healed_.push_back(std::move(healed));
  }

  // By sequence.
  std::multimap<uint64_t, Incident> TakeDue(Seconds now) {
    const std::lock_guard lock(mutex_);
    std::multimap<uint64_t, Incident> ready;
    std::erase_if(due_, [&](const auto& entry) {
      const auto& [incident, at] = entry.second;
      if (at + (incident.awaits_rerun() || incident.awaits_checkpoint ? kForRerun : 0) > now)
        return false;
      if ((incident.open || incident.recurs()) && said_.size() < kMaxKnown) {
        said_[incident.id] = incident.severity;
      }
      ready.emplace(incident.first.sequence, incident);
      return true;
    });
    return ready;
  }

 private:
  // Whether an earlier attempt has already told of this episode, at the same severity.
  static bool WasToldBefore(const Incident& incident) {
    return incident.same_episode && incident.severity != Severity::kCritical;
  }

  struct Due {
    Incident incident;
    Seconds at;
  };

  std::mutex mutex_;
  std::map<std::string, Due> due_;
  std::map<std::string, Severity> said_;
  std::vector<Incident> healed_;
};

}  // namespace gradwatch::daemon
