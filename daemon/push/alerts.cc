#include "daemon/push/alerts.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "daemon/incidents/wording.h"
#include "daemon/views/labels.h"

namespace gradwatch::daemon {
namespace {

using Json = nlohmann::json;

// "GradwatchGradSpike".
std::string AlertName(const std::string& kind) {
  std::string name = "Gradwatch";
  for (const absl::string_view word : absl::StrSplit(kind, '_')) {
    absl::StrAppend(&name, absl::AsciiStrToUpper(word.substr(0, 1)), word.substr(1));
  }
  return name;
}

// The alert has no times, so it lapses by Alertmanager's resolve_timeout. One node must not resolve
// an alert that another node still holds.
Json AlertOf(const Incident& incident, const Home& home) {
  const std::string kind(NameOf(incident.kind));
  Json labels = {{"alertname", AlertName(kind)}, {"training_job", incident.job}};
  // The Prometheus Operator gives a team the alerts that have its namespace.
  if (!incident.owner.empty()) labels["namespace"] = labels["owner"] = incident.owner;
  for (const auto& [name, value] : LabelsOf(incident)) {
    if (!value.empty()) labels[name] = value;
  }
  std::string summary = absl::StrCat(kind, " in ", incident.job, " at step ", incident.first.step);
  for (const auto& [name, lead] :
       {std::pair{"rank", ", rank "}, {"host", " on "}, {"phase", ", "}, {"tensor", ", "}}) {
    if (labels.contains(name)) absl::StrAppend(&summary, lead, labels[name].get<std::string>());
  }
  if (incident.checkpoint) summary += "; safe checkpoint " + Printable(incident.checkpoint->path);
  Json alert = {{"labels", labels},
                {"annotations",
                 {{"summary", summary},
                  {"description", Message(incident)},
                  {"id", incident.id},
                  {"details", home.Details(incident)}}}};
  if (const std::string link = home.Link(incident); !link.empty()) {
    alert["generatorURL"] = alert["annotations"]["link"] = link;
  }
  if (!home.docs.empty()) {
    alert["annotations"]["runbook_url"] =
        absl::StrCat(absl::StripSuffix(home.docs, "/"), "/runbook.md#", kind);
  }
  return alert;
}

}  // namespace

Alerts AlertsOf(const Node& node, const Telling& tell, const Home& home, Seconds now) {
  Json alerts = Json::array();
  node.Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const Incident* incident : job.ActiveIncidents(now)) {
        if (incident->severity == Severity::kInfo) continue;
        if (const auto told = tell(*incident, *job.Find(incident->attempt))) {
          alerts.push_back(AlertOf(*told, home));
        }
      }
    }
  });
  const auto text = [](const Json& json) {
    return json.dump(-1, ' ', false, Json::error_handler_t::replace);
  };
  Alerts result{text(alerts)};
  for (const Json& alert : alerts) result.identity += text(alert["labels"]);
  return result;
}

}  // namespace gradwatch::daemon
