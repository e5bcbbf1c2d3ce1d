#include <algorithm>
#include <set>

#include "daemon/cli/commands.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/terminal.h"
#include "daemon/views/incident_json.h"

namespace gradwatch::daemon {

absl::Status ListIncidents(const Selection& selection, bool json) {
  const absl::StatusOr<Selected> selected = Select(selection);
  if (!selected.ok()) return selected.status();
  Home home;
  PointTo(selection, home);
  const Terminal terminal(stdout, home);
  std::vector<Incident> all;
  // An episode that goes on across a resume is listed once, with the attempt that has its end.
  std::set<std::string> carried_on;
  for (History* history : selected->attempts) {
    for (const Incident& each : history->MergedIncidents()) {
      if (each.same_episode) carried_on.insert(each.continues);
    }
  }
  for (History* history : selected->attempts) {
    std::vector<Incident> incidents = history->Incidents();
    std::erase_if(incidents, [&](const Incident& each) {
      return each.severity != Severity::kCritical && FamilyOf(each.kind) != Family::kBlind &&
             (carried_on.contains(each.id) || std::ranges::any_of(each.other_ids, [&](auto& id) {
                return carried_on.contains(id);
              }));
    });
    all.insert(all.end(), incidents.begin(), incidents.end());
    if (json) continue;
    if (history != selected->attempts.front()) terminal.Print("\n");
    terminal.PrintVerdict(*history, incidents);
    for (const Incident& incident : incidents) terminal.PrintIncident(incident);
  }
  if (json) {
    terminal.Print(IncidentsAsJson(all));
  } else if (selected->attempts.empty()) {
    terminal.Print("no data: no job has reported\n");
  }
  return selected->Finish();
}

}  // namespace gradwatch::daemon
