#pragma once

#include <string>

#include "daemon/clock.h"
#include "daemon/node.h"

namespace gradwatch::daemon {

// The node's state in Prometheus's text format. Scraping changes nothing.
std::string RenderMetrics(const Node& node, Seconds now);

}  // namespace gradwatch::daemon
