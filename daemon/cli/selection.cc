#include "daemon/cli/selection.h"

#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/names.h"
#include "base/status.h"
#include "daemon/cli/options.h"
#include "daemon/incidents/wording.h"
#include "daemon/serve/store_api.h"

namespace gradwatch::daemon {
namespace {

absl::StatusOr<std::unique_ptr<Archive>> OpenAll(const Selection& selection) {
  std::vector<std::string> folders = selection.data;
  if (folders.empty() && selection.from.empty()) {
    const absl::StatusOr<std::string> folder = DefaultDataFolder();
    if (!folder.ok()) return folder.status();
    folders = {*folder};
  }
  const absl::StatusOr<std::string> token = ReadToken(selection.token_file);
  if (!token.ok()) return token.status();
  std::vector<Archive::Source> daemons;
  for (const std::string& url : selection.from) {
    const auto daemon = HttpClient::For(url, *token);
    if (!daemon.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--from ", url, ": ", daemon.status().message()));
    }
    daemons.push_back({(*daemon)->name(),
                       [url, token = *token]() -> absl::StatusOr<std::unique_ptr<StoreSource>> {
                         auto client = HttpClient::For(url, token);
                         if (!client.ok()) return client.status();
                         return SourceOf(*std::move(client));
                       }});
  }
  return Archive::Open(folders, daemons);
}

}  // namespace

absl::StatusOr<Selected> Select(const Selection& selection) {
  auto archive = OpenAll(selection);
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

History* Selected::LatestWithSteps() const {
  const auto found = std::find_if(attempts.rbegin(), attempts.rend(),
                                  [](const History* each) { return each->row().steps > 0; });
  return found == attempts.rend() ? nullptr : *found;
}

std::string FlagsOf(const Selection& selection) {
  std::string flags;
  const auto add = [&](const char* flag, const std::string& value) {
    absl::StrAppend(&flags, " ", flag, " ", ShellWord(Printable(value)));
  };
  const auto whole = [](const std::string& path) {
    std::error_code ignored;
    return std::filesystem::absolute(path, ignored).lexically_normal().string();
  };
  for (const std::string& folder : selection.data) add("--data", whole(folder));
  for (const std::string& url : selection.from) {
    if (const auto daemon = HttpClient::For(url); daemon.ok()) add("--from", (*daemon)->name());
  }
  if (!selection.token_file.empty()) add("--token-file", whole(selection.token_file));
  return flags;
}

}  // namespace gradwatch::daemon
