// The active incidents, as Alertmanager takes them.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "daemon/live/node.h"
#include "daemon/views/home.h"

namespace gradwatch::daemon {

struct Alerts {
  std::string json;      // For Alertmanager's /api/v2/alerts.
  std::string identity;  // Changes only when the set of alerts does. Empty if there is none.
};

// An active incident as this node should tell it, or nothing if this node should not. The function
// runs under the Node's lock.
using Telling = std::function<std::optional<Incident>(const Incident&, const Attempt&)>;

// The labels are those that deploy/prometheus/alerts.yml gives.
Alerts AlertsOf(const Node& node, const Telling& tell, const Home& home, Seconds now);

}  // namespace gradwatch::daemon
