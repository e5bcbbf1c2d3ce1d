// An incident as each service takes it: within its limits, and with users' names kept from being
// read as markup or mentions.
#pragma once

#include <string>

#include "daemon/incidents/incident.h"
#include "daemon/push/service.h"
#include "daemon/views/home.h"

namespace gradwatch::daemon {

std::string BodyFor(const Service& service, const Incident& incident, const Home& home);

// PagerDuty's name for the alert of an incident, and the event that resolves such an alert.
std::string PagerKeyOf(const Incident& incident);
std::string Resolution(const Service& service, const std::string& key);

}  // namespace gradwatch::daemon
