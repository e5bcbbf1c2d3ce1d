#include "daemon/cli/stopper.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "daemon/cli/processes.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {

bool Stopper::Look(const Node& node, Seconds now) {
  bool patient = false;
  node.Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const auto& attempt : job.attempts()) {
        if (!attempt->began_here()) continue;
        for (const Incident& incident : attempt->incidents()) {
          if (!incident.stops() || incident.severity < least_) continue;
          if (!reason_) since_ = now;
          reason_ = reason_.value_or(Headline(incident));
          patient |= incident.awaits_rerun();
          if (!incident.stands()) continue;
          for (const auto& [number, rank] : attempt->roster().ranks())
            harmed_.insert(static_cast<pid_t>(rank.pid));
        }
        // Every node must end with the same status, since the scheduler may go by any node's
        // status.
        if (attempt->votes_to_stop() && attempt->has_other_nodes() && !reason_) {
          since_ = now;
          reason_ = "an incident that another node has found";
        }
        patient |= std::ranges::any_of(attempt->roster().ranks(), [](const auto& entry) {
          return entry.second.heartbeat && entry.second.heartbeat->stops_itself;
        });
      }
    }
  });
  return reason_ && now - since_ >= (patient ? kForItself : kDelay);
}

bool Stopper::End(std::set<pid_t> roots, Seconds now) {
  // A launcher gives each rank a session of its own, and a shell passes no signal on.
  const Processes now_running;
  for (const auto& [pid, started] : std::exchange(processes_, {})) {
    const auto found = now_running.all().find(pid);
    if (found != now_running.all().end() && found->second.started == started) roots.insert(pid);
  }
  for (const pid_t pid : now_running.Under(roots)) {
    const Processes::Process& process = now_running.all().at(pid);
    if (!process.is_zombie) processes_[pid] = process.started;
  }
  if (!told_at_ || now - *told_at_ > kForTerm) {
    for (const pid_t pid : harmed_) {
      if (processes_.contains(pid)) kill(pid, SIGKILL);
    }
    for (const auto& [pid, started] : processes_) kill(pid, told_at_ ? SIGKILL : SIGTERM);
  }
  told_at_ = told_at_.value_or(now);
  return !processes_.empty() && now - *told_at_ < 2 * kForTerm;
}

}  // namespace gradwatch::daemon
