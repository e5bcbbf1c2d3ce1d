#pragma once

#include <memory>

#include "daemon/incidents/checkpoints.h"

namespace gradwatch::daemon {

// Looks at checkpoints for the daemon, on a thread of its own, since a network file system can
// hang. Any thread may ask. A caller may hold the Node's lock, so all callers together wait a
// quarter of the time at most.
class Inspector {
 public:
  Inspector();
  ~Inspector();

  // kBeingChecked if there is no answer yet, and kUnchecked if there has been none for some
  // seconds.
  Condition Look(const Checkpoint& checkpoint);

  // A job has saved, so its rotation may have deleted any file.
  void Invalidate();

 private:
  struct State;

  const std::shared_ptr<State> state_;
};

}  // namespace gradwatch::daemon
