#include "daemon/store/incident_codec.h"

#include <nlohmann/json.hpp>
#include <regex>
#include <utility>

#include "daemon/incidents/wording.h"

namespace gradwatch {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Rerun, sequence, outcome, operation, only_read,
                                                module, source, rank)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(RareNote, text, share)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Outlier, level, jump, tensor, row, others,
                                                rare_notes, in_batch, forward)
}  // namespace gradwatch

namespace gradwatch::daemon {

// The members' names are the stored keys.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Point, sequence, step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Origin, ranks, host, phase, tensor, order, nan, inf,
                                                or_beside, heard, holders, voters, job_holders)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Spike, sequence, step, rank, host, outlier,
                                                others_level, others_jump, heard, voters, compared,
                                                notes_differ)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Incident, first, harmful, needs_restart, origin,
                                                began, evidence, advice, id, job, attempt, rule,
                                                raised, last, open, healed, relative, time,
                                                raised_time, last_time, spikes, latest, continues,
                                                same_episode, holds_until)

namespace {

// Release 0.1 stored the advice with a step written into it, and did not say what had healed.
void UpgradeFromFirstRelease(const std::string& next, const AttemptRow& attempt,
                             Incident& incident) {
  static const std::regex restart(
      "(; then )?(restart from step -?\\d+ or earlier|no step of this attempt is known to be safe: "
      "start it again|(, then )?resume( from the latest checkpoint)?$)(, )?");
  const Family family = FamilyOf(incident.kind);
  incident.advice = std::regex_replace(next, restart, "");
  incident.needs_restart = incident.advice != next;
  if (incident.needs_restart && !incident.advice.empty() && !incident.advice.starts_with("with ")) {
    incident.advice.insert(0, "but first ");
  }
  incident.harmful =
      family == Family::kInstability || (incident.needs_restart && family != Family::kHalt);
  const bool lasted =
      attempt.ended() && std::cmp_greater_equal(incident.last.sequence + 1, attempt.next_sequence);
  incident.healed = !incident.open && (!lasted || incident.kind == IncidentKind::kStall);
}

void EncodeBatchPlace(const BatchPlace& place, nlohmann::json& origin) {
  if (place == BatchPlace{}) return;
  nlohmann::json& json =
      origin["batch"] = {{"micro_batches", place.micro_batches}, {"notes", place.notes}};
  if (place.micro_batch) json["micro_batch"] = *place.micro_batch;
  if (place.sample) json["sample"] = *place.sample;
}

BatchPlace DecodeBatchPlace(const nlohmann::json& json) {
  BatchPlace place{.micro_batches = json.at("micro_batches"), .notes = json.at("notes")};
  if (json.contains("micro_batch")) place.micro_batch = json.at("micro_batch").get<uint32_t>();
  if (json.contains("sample")) place.sample = json.at("sample").get<uint32_t>();
  return place;
}

}  // namespace

std::string EncodeIncident(const Incident& incident) {
  nlohmann::json json = incident;
  json["kind"] = NameOf(incident.kind);
  json["severity"] = NameOf(incident.severity);
  json["origin"]["evidence"] = incident.origin.basis;
  EncodeBatchPlace(incident.origin.batch, json["origin"]);
  for (const Spike& spike : incident.origins) {
    EncodeBatchPlace(spike.outlier.batch, json["origins"].emplace_back(spike));
  }
  if (incident.rerun) json["rerun"] = *incident.rerun;
  if (incident.origin.voted_rank) json["origin"]["voted_rank"] = *incident.origin.voted_rank;
  if (incident.before) json["before"] = *incident.before;
  if (incident.before && incident.before->step != Point::kNoStep) {
    json["last_clean_step"] = incident.before->step;
  }
  if (incident.crossed) json["crossed"] = *incident.crossed;
  if (incident.baseline) json["baseline"] = *incident.baseline;
  json["next"] = Next(incident);  // For the commands of release 0.1, through --from.
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Incident> DecodeIncident(std::string_view text, const AttemptRow& attempt) {
  try {
    const auto json = nlohmann::json::parse(text);
    auto incident = json.get<Incident>();
    const auto kind =
        FromName<IncidentKind>(kIncidentKindNames, json.at("kind").get<std::string>());
    const auto severity =
        FromName<Severity>(kSeverityNames, json.at("severity").get<std::string>());
    if (!kind || !severity ||
        static_cast<size_t>(incident.origin.phase) >= std::size(kPhaseNames)) {
      return std::nullopt;
    }
    incident.kind = *kind;
    incident.severity = *severity;
    incident.owner = attempt.owner;
    if (json.at("origin").contains("voted_rank")) {
      incident.origin.voted_rank = json.at("origin").at("voted_rank").get<uint32_t>();
    }
    incident.origin.basis = json.at("origin").value("evidence", Basis::kUnknown);
    if (json.at("origin").contains("batch")) {
      incident.origin.batch = DecodeBatchPlace(json.at("origin").at("batch"));
    }
    for (const nlohmann::json& each : json.value("origins", nlohmann::json::array())) {
      Spike& spike = incident.origins.emplace_back(each.get<Spike>());
      if (each.contains("batch")) spike.outlier.batch = DecodeBatchPlace(each.at("batch"));
    }
    if (json.contains("rerun")) incident.rerun = json.at("rerun").get<Rerun>();
    if (json.contains("before")) {
      incident.before = json.at("before").get<Point>();
    } else if (json.contains("last_clean_step")) {  // Releases up to 0.2 stored only the number.
      const auto step = json.at("last_clean_step").get<int64_t>();
      const int64_t sequence = incident.first.sequence - (incident.first.step - step);
      incident.before = {std::max<int64_t>(sequence, 0), step};
    }
    if (json.contains("crossed")) incident.crossed = json.at("crossed").get<int64_t>();
    if (json.contains("baseline")) incident.baseline = json.at("baseline").get<double>();
    if (!json.contains("latest")) incident.latest = incident.first;
    if (!json.contains("healed")) {
      UpgradeFromFirstRelease(json.value("next", ""), attempt, incident);
    }
    return incident;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace gradwatch::daemon
