#include "daemon/cli/checkpoint.h"

#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/selection.h"
#include "daemon/cli/terminal.h"

namespace gradwatch::daemon {

std::optional<Checkpoint> ExistingCheckpoint(History& history, const Incident& incident) {
  for (Checkpoint& each : history.SafeCheckpoints()) {
    if (!Suits(each, incident)) continue;
    std::error_code ignored;
    const bool remote = each.path.find("://") != std::string::npos;  // It cannot be looked for.
    if (remote || std::filesystem::exists(each.path, ignored)) return std::move(each);
  }
  return std::nullopt;
}

absl::Status PrintCheckpoint(const Selection& selection) {
  const absl::StatusOr<Selected> selected = Select(selection);
  if (!selected.ok()) return selected.status();
  const absl::StatusOr<History*> latest = selected->Latest();
  if (!latest.ok()) return latest.status();
  const std::string& job = (*latest)->row().job;
  for (const History* each : selected->attempts) {
    if (each->row().job == job) continue;
    return absl::InvalidArgumentError(absl::StrCat("the data has several jobs, such as ", job,
                                                   " and ", each->row().job,
                                                   "; choose one with --job"));
  }
  const std::optional<Checkpoint> found = ExistingCheckpoint(**latest);
  const std::vector<Checkpoint> safe = (*latest)->SafeCheckpoints();
  GW_RETURN_IF_ERROR(selected->archive->TakeStatus());
  if (found) {
    // A script needs the very bytes.
    Terminal(stdout).Print((isatty(STDOUT_FILENO) != 0 ? Printable(found->path) : found->path) +
                           "\n");
    return absl::OkStatus();
  }
  if (safe.empty())
    return absl::NotFoundError(absl::StrCat(job, " has declared no checkpoint that is safe"));
  return absl::NotFoundError(absl::StrCat("no safe checkpoint of ", job,
                                          " is still there; the newest was ", safe.front().path));
}

}  // namespace gradwatch::daemon
