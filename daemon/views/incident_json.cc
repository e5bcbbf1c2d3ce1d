#include "daemon/views/incident_json.h"

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "daemon/incidents/wording.h"

namespace gradwatch::daemon {
namespace {

using OrderedJson = nlohmann::ordered_json;

OrderedJson TextOrNull(std::string_view text) {
  return text.empty() ? OrderedJson() : OrderedJson(text);
}

template <class T>
OrderedJson OrNull(const std::optional<T>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

OrderedJson TimeOrNull(double time) { return time > 0 ? OrderedJson(time) : OrderedJson(); }

OrderedJson Described(const Origin& found, const Rerun& rerun) {
  Origin origin = found.Named();
  if (found.elsewhere() && found.voted_rank) origin.ranks = {*found.voted_rank};
  // A reduced gradient shows no rank, but a rerun does.
  if (origin.ranks.empty() && origin.basis == Basis::kReduced && !rerun.operation.empty())
    origin.ranks = {rerun.rank};
  return {{"rank", origin.ranks.empty() ? OrderedJson() : OrderedJson(origin.ranks.front())},
          {"ranks", origin.ranks},
          {"host", TextOrNull(origin.host)},
          {"phase",
           origin.phase == Phase::kUnknown ? OrderedJson() : OrderedJson(NameOf(origin.phase))},
          {"tensor", TextOrNull(origin.tensor)},
          {"micro_batch", OrNull(origin.batch.micro_batch)},
          {"sample", OrNull(origin.batch.sample)},
          {"notes", TextOrNull(origin.batch.notes)},
          {"operator", TextOrNull(rerun.operation)},
          {"module", TextOrNull(rerun.module)},
          {"source", TextOrNull(rerun.source)},
          {"repeated", OrNull(rerun.repeated())}};
}

OrderedJson Described(const Incident& incident) {
  OrderedJson precursors = OrderedJson::array();
  for (const Precursor& each : incident.precursors) precursors.push_back(each.id);
  OrderedJson spikes = OrderedJson::array();
  for (const Spike& each : incident.origins) {
    spikes.push_back({{"step", each.step}, {"origin", Described(each.Named(), {})}});
  }
  return {
      {"id", incident.id},
      {"owner", TextOrNull(incident.owner)},
      {"job", incident.job},
      {"attempt", incident.attempt},
      {"kind", NameOf(incident.kind)},
      {"severity", NameOf(incident.severity)},
      {"first_step", incident.first.step},
      {"raised_step", incident.raised.step},
      {"last_step", incident.last.step},
      {"time", TimeOrNull(incident.time)},
      {"raised_time", TimeOrNull(incident.raised_time)},
      {"last_time", TimeOrNull(incident.last_time)},
      {"open", incident.open},
      {"last_clean_step", incident.safe.step ? OrderedJson(*incident.safe.step) : OrderedJson()},
      {"last_clean_attempt",
       !incident.safe.step
           ? OrderedJson()
           : OrderedJson(incident.safe.attempt.empty() ? incident.attempt : incident.safe.attempt)},
      {"checkpoint", incident.checkpoint ? OrderedJson(incident.checkpoint->path) : OrderedJson()},
      {"preceded_by", precursors},
      {"message", Message(incident)},
      {"origin", Described(incident.origin, incident.rerun.value_or(Rerun{}))},
      {"spikes", spikes}};
}

std::string Dumped(const OrderedJson& json) {
  return json.dump(2, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

}  // namespace

std::string IncidentsAsJson(std::span<const Incident> incidents) {
  OrderedJson array = OrderedJson::array();
  for (const Incident& incident : incidents) array.push_back(Described(incident));
  return Dumped(array);
}

std::string IncidentAsJson(const Incident& incident) { return Dumped(Described(incident)); }

std::string WebhookJson(const Incident& incident, const Home& home) {
  OrderedJson json = Described(incident);
  json["details"] = home.Details(incident);
  json["link"] = TextOrNull(home.Link(incident));
  // Chat services read <!channel> and <url|label> in `text` as markup.
  json["text"] = absl::StrReplaceAll(
      absl::StrCat(absl::AsciiStrToUpper(std::string(NameOf(incident.severity))), " ",
                   Message(incident), " Details: ", home.Details(incident)),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}});
  return Dumped(json);
}

}  // namespace gradwatch::daemon
