#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "daemon/cli/commands.h"
#include "daemon/store/archive.h"

namespace gradwatch::daemon {

struct Selected {
  std::unique_ptr<Archive> archive;
  std::vector<History*> attempts;  // Oldest first.
};

absl::StatusOr<Selected> Select(const Selection& selection);

// "no job is named 'lama'; near names: llama-7b".
absl::Status NoSuch(const std::string& what, const std::string& name,
                    const std::set<std::string>& known);

}  // namespace gradwatch::daemon
