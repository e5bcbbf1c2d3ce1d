#pragma once

#include <string>

#include "base/clock.h"
#include "daemon/live/node.h"
#include "daemon/views/home.h"

namespace gradwatch::daemon {

// The node's state in Prometheus's text format. Scraping changes nothing.
std::string RenderMetrics(const Node& node, Seconds now, const Home& home = {});

}  // namespace gradwatch::daemon
