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
};

absl::StatusOr<Selected> Select(const Selection& selection);

}  // namespace gradwatch::daemon
