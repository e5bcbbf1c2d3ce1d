#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "daemon/incidents/incident.h"
#include "daemon/store/row.h"

namespace gradwatch::daemon {

// The point that an attempt was resumed from.
struct Descent {
  std::string job;
  std::string attempt;
  Point at;  // That attempt's step which left the weights.
  // By the weights, or by the path that was loaded. Otherwise only names and step numbers say so,
  // which is enough to check the resume, and never enough to name a checkpoint.
  bool proven = false;
  bool goes_on = false;  // It is the same training, and no fine-tune, so it keeps the baselines.
};

// How an attempt began: a row of the starts table.
struct Start {
  int64_t first_step = 0;
  bool numbered = false;    // The job gives its own step numbers.
  int64_t step_offset = 0;  // Added to the steps of a job that gives no numbers.
  uint64_t names = 0;       // Of its first Snapshot. 0 if it has none.
  uint64_t digest = 0;      // Of its first Snapshot. 0 if it has none.
  std::string loaded;       // The checkpoint that the job says it loaded.
  std::string launch;       // What `gradwatch run` knew the job as, before it had named itself.
  std::optional<int64_t> suspect;  // From Engine::Suspect.
  std::optional<Descent> descent;

  static Start From(const Row& row);
};

}  // namespace gradwatch::daemon
