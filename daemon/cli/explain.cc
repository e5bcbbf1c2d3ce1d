#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/names.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/terminal.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

struct Found {
  History* history;
  Incident incident;
};

absl::StatusOr<Found> ById(const Selected& selected, const std::string& id) {
  std::vector<Found> matches;
  std::set<std::string> ids;
  for (History* history : selected.attempts) {
    for (const Incident& incident : history->Incidents()) {
      ids.insert(incident.id);
      const auto named = [&](const std::string& known) { return known.starts_with(id); };
      if (named(incident.id) ||
          std::any_of(incident.other_ids.begin(), incident.other_ids.end(), named)) {
        matches.push_back({history, incident});
      }
    }
  }
  if (matches.empty()) return absl::NotFoundError(NoSuch("incident", id, {ids.begin(), ids.end()}));
  if (matches.size() == 1) return matches.front();
  return absl::InvalidArgumentError(absl::StrCat("'", id, "' could be ", matches[0].incident.id,
                                                 " or ", matches[1].incident.id,
                                                 "; give more of the id"));
}

// The worst incident of the latest attempt that has any.
std::optional<Found> Worst(const Selected& selected) {
  for (auto history = selected.attempts.rbegin(); history != selected.attempts.rend(); ++history) {
    const std::vector<Incident> incidents = (*history)->Incidents();
    const auto worst = std::ranges::max_element(incidents, {}, &Incident::weight);
    if (worst != incidents.end()) return Found{*history, *worst};
  }
  return std::nullopt;
}

}  // namespace

absl::Status Explain(const Selection& selection, const std::string& id) {
  const absl::StatusOr<Selected> selected = Select(selection);
  if (!selected.ok()) return selected.status();
  const Terminal terminal(stdout);
  std::optional<Found> found;
  if (id.empty()) {
    found = Worst(*selected);
  } else if (absl::StatusOr<Found> named = ById(*selected, id); named.ok()) {
    found = *std::move(named);
  } else {
    return named.status();
  }
  if (!found) {
    if (selected->attempts.empty()) {
      terminal.Print("no data: no job has reported\n");
    } else {
      terminal.PrintVerdict(*selected->attempts.back(), {});
    }
    return selected->Finish();
  }
  auto& [history, incident] = *found;
  const auto latest =
      std::find_if(selected->attempts.rbegin(), selected->attempts.rend(),
                   [&own = history->row()](History* each) { return each->row().HasJobOf(own); });
  if (*latest != history) {
    terminal.PrintVerdict(**latest, (*latest)->Incidents());
    terminal.Print("That is the job's latest attempt. What follows is about an earlier one.\n\n");
  }
  terminal.PrintVerdict(*history, history->Incidents());
  terminal.PrintIncident(incident);
  if (incident.may_need_checkpoint()) {
    const Choice choice = selected->stores->lineage().Choose(*history, incident.safe.sequence);
    if (!choice.passed_over.empty()) terminal.Print("  missing  " + choice.passed_over + "\n");
    if (!choice.doubt.empty()) terminal.Print("  unsure   " + choice.doubt + "\n");
  }
  terminal.Print(
      absl::StrCat("  safe     ", Safe(incident.safe), "\n  id       ", incident.id, "\n"));
  for (const Table& table : EvidenceFor(*history, incident)) {
    terminal.Print("\n");
    terminal.PrintTable(table);
  }
  return selected->Finish();
}

}  // namespace gradwatch::daemon
