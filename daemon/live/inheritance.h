// Shows a new attempt's rules what the unbroken run's rules would have seen by then.
#pragma once

#include "daemon/incidents/engine.h"
#include "daemon/store/lineage.h"

namespace gradwatch::daemon {

// How far back the rules look again, after a restart of the daemon or of the job.
inline constexpr int64_t kRelearnSteps = 100'000;

// Gives `engine` the last `steps` steps up to the point of `descent`, if the attempt goes on from
// there, and that point to check against. `roster` gains the earlier attempts' tensors.
void PassOnBaselines(Lineage& lineage, const Descent& descent, const Snapshot& first,
                     uint32_t world_size, int64_t steps, Roster& roster, Engine& engine);

}  // namespace gradwatch::daemon
