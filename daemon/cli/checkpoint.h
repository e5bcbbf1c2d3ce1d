#pragma once

#include <optional>

#include "daemon/store/archive.h"

namespace gradwatch::daemon {

// The newest of the attempt's safe checkpoints that this machine can see. The daemon itself never
// looks, since a network file system can hang it.
std::optional<Checkpoint> ExistingCheckpoint(History& history, const Incident& incident = {});

}  // namespace gradwatch::daemon
