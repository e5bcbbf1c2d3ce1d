#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/cli/commands.h"

namespace gradwatch::daemon {

// The variables with which a Python watches its own training. It needs a file, which goes in
// `folder`.
absl::StatusOr<std::map<std::string, std::string>> PrepareAttach(const AttachOptions& attach,
                                                                 const StopOptions& stop,
                                                                 const std::string& folder);

}  // namespace gradwatch::daemon
