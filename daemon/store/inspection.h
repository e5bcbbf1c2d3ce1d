#pragma once

#include <map>
#include <string>

#include "base/seal.h"
#include "daemon/incidents/checkpoints.h"

namespace gradwatch::daemon {

// Looks at what is at a checkpoint's path now. Files that have not changed are read only once. It
// may hang with the file system.
class Inspection {
 public:
  Condition operator()(const Checkpoint& checkpoint);

 private:
  static constexpr size_t kMaxRemembered = 64;

  std::map<std::string, std::pair<Listing, Seal>> seals_;  // By path.
};

}  // namespace gradwatch::daemon
