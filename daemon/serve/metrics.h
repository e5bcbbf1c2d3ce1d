#pragma once

#include <string>

#include "daemon/clock.h"
#include "daemon/node.h"

namespace gradwatch::daemon {

// An incident stays active this long after its last finding, so that no scrape can miss it.
inline constexpr Seconds kIncidentHold = 5 * 60;

// The node's state in Prometheus's text format. Scraping changes nothing.
std::string RenderMetrics(const Node& node, Seconds now);

}  // namespace gradwatch::daemon
