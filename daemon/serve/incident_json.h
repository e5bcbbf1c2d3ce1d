#pragma once

#include <span>
#include <string>

#include "daemon/rules/incident.h"

namespace gradwatch::daemon {

// The public form of incidents: one JSON array, described in docs/cli.md.
std::string IncidentsAsJson(std::span<const Incident> incidents);

}  // namespace gradwatch::daemon
