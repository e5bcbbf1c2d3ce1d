#pragma once

#include <span>
#include <string>

#include "daemon/incidents/incident.h"
#include "daemon/views/home.h"

namespace gradwatch::daemon {

// The public form of incidents: one JSON array, described in docs/reference/commands.md.
std::string IncidentsAsJson(std::span<const Incident> incidents);

std::string IncidentAsJson(const Incident& incident);

// One incident, with a `text` for chat services to show.
std::string WebhookJson(const Incident& incident, const Home& home);

}  // namespace gradwatch::daemon
