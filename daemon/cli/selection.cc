#include "daemon/cli/selection.h"

#include <set>
#include <utility>

#include "daemon/rules/wording.h"

namespace gradwatch::daemon {

absl::StatusOr<Selected> Select(const Selection& selection) {
  auto archive =
      Archive::Open(selection.data.empty() ? std::vector{DefaultDataFolder()} : selection.data);
  if (!archive.ok()) return archive.status();
  Selected selected{.archive = *std::move(archive)};
  std::set<std::string_view> jobs;
  std::set<std::string_view> attempts;
  for (const auto& history : selected.archive->attempts()) {
    const AttemptRow& row = history->row();
    jobs.insert(row.job);
    if (!selection.job.empty() && row.job != selection.job) continue;
    attempts.insert(row.name);
    if (selection.attempt.empty() || row.name == selection.attempt) {
      selected.attempts.push_back(history.get());
    }
  }
  if (!selection.job.empty() && attempts.empty())
    return absl::NotFoundError(NoSuch("job", selection.job, jobs));
  if (!selection.attempt.empty() && selected.attempts.empty()) {
    return absl::NotFoundError(NoSuch("attempt", selection.attempt, attempts));
  }
  return selected;
}

absl::StatusOr<History*> Selected::Latest() const {
  if (attempts.empty()) return absl::NotFoundError("no data: no job has reported");
  return attempts.back();
}

}  // namespace gradwatch::daemon
