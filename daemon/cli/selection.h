#pragma once

#include <memory>
#include <vector>

#include "daemon/cli/commands.h"
#include "daemon/store/archive.h"

namespace gradwatch::daemon {

struct Selected {
  std::unique_ptr<Archive> archive;
  std::vector<History*> attempts;  // Oldest first.

  absl::StatusOr<History*> Latest() const;
  History* LatestWithSteps() const;  // Or null.
};

absl::StatusOr<Selected> Select(const Selection& selection);

// The flags that select the same data again, each after a space, for a command that can be pasted.
std::string FlagsOf(const Selection& selection);

}  // namespace gradwatch::daemon
