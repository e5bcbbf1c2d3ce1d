#include "daemon/store/incident_codec.h"

#include <nlohmann/json.hpp>

namespace gradwatch::daemon {

// The members' names are the stored keys.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Point, sequence, step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Origin, ranks, host, phase, tensor, evidence, order,
                                                nan, inf, heard, holders, voters, job_holders)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Incident, first, origin, began, evidence, next, id,
                                                job, attempt, rule, raised, last, open, relative,
                                                time)

std::string EncodeIncident(const Incident& incident) {
  nlohmann::json json = incident;
  json["kind"] = NameOf(incident.kind);
  json["severity"] = NameOf(incident.severity);
  if (incident.last_clean_step) json["last_clean_step"] = *incident.last_clean_step;
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Incident> DecodeIncident(std::string_view text) {
  try {
    const auto json = nlohmann::json::parse(text);
    auto incident = json.get<Incident>();
    const auto kind =
        FromName<IncidentKind>(kIncidentKindNames, json.at("kind").get<std::string>());
    const auto severity =
        FromName<Severity>(kSeverityNames, json.at("severity").get<std::string>());
    if (!kind || !severity || incident.origin.phase > Phase::kReduced) return std::nullopt;
    incident.kind = *kind;
    incident.severity = *severity;
    if (json.contains("last_clean_step")) {
      incident.last_clean_step = json.at("last_clean_step").get<int64_t>();
    }
    return incident;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace gradwatch::daemon
