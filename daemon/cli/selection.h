#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "daemon/archive/archive.h"
#include "daemon/cli/commands.h"
#include "daemon/views/home.h"

namespace gradwatch::daemon {

struct Selected {
  std::unique_ptr<Stores> stores;
  std::vector<History*> attempts;  // Oldest first.

  absl::StatusOr<History*> Latest() const;
  History* LatestWithSteps() const;  // Or null.

  // For a command that has given its answer: says what could not be read, and fails if that is all.
  absl::Status Finish() const;
};

// Null if `selection` names no archive.
absl::StatusOr<std::shared_ptr<Archive>> ArchiveOf(const Selection& selection);

// The data folders and daemons of `selection`, with `archived`. With none of those, the default
// folder.
absl::StatusOr<std::unique_ptr<Stores>> OpenAll(const Selection& selection,
                                                std::vector<Stores::Source> archived);

// `starting` is the job that is about to start, or empty if its name is not known. In an archive it
// narrows the search as `selection.job` would, but it selects nothing.
absl::StatusOr<Selected> Select(const Selection& selection,
                                const std::optional<std::string>& starting = {});

// Makes the commands in `home` select the same data again, so that they can be pasted.
void PointTo(const Selection& selection, Home& home);

}  // namespace gradwatch::daemon
