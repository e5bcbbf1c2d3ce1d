#include "daemon/cli/selection.h"

#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/names.h"
#include "base/status.h"
#include "daemon/cli/options.h"
#include "daemon/incidents/wording.h"
#include "daemon/serve/store_api.h"

namespace gradwatch::daemon {

absl::StatusOr<std::shared_ptr<Archive>> ArchiveOf(const Selection& selection) {
  if (selection.archive.empty()) return nullptr;
  auto bucket = Bucket::At(selection.archive);
  if (!bucket.ok()) return bucket.status();
  return std::make_shared<Archive>(*std::move(bucket));
}

absl::StatusOr<std::unique_ptr<Stores>> OpenAll(const Selection& selection,
                                                std::vector<Stores::Source> archived) {
  std::vector<std::string> folders = selection.data;
  if (folders.empty() && selection.from.empty() && archived.empty()) {
    const absl::StatusOr<std::string> folder = DefaultDataFolder();
    if (!folder.ok()) return folder.status();
    folders = {*folder};
  }
  const absl::StatusOr<std::string> token = ReadToken(selection.token_file);
  if (!token.ok()) return token.status();
  std::vector<Stores::Source> daemons;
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
  std::ranges::move(archived, std::back_inserter(daemons));
  return Stores::Open(folders, daemons);
}

absl::StatusOr<Selected> Select(const Selection& selection,
                                const std::optional<std::string>& starting) {
  const auto archive = ArchiveOf(selection);
  if (!archive.ok()) return archive.status();
  const Archive::Query query{.owner = OwnerOrOwn(selection.owner),
                             .job = selection.job.empty() ? starting.value_or("") : selection.job,
                             .attempt = selection.attempt,
                             .is_over = starting.has_value()};
  auto stores =
      OpenAll(selection, *archive ? (*archive)->Find(query) : std::vector<Stores::Source>());
  if (!stores.ok()) return stores.status();
  Selected selected{.stores = *std::move(stores)};
  std::set<std::string_view> jobs;
  std::set<std::string_view> attempts;
  for (const auto& history : selected.stores->attempts()) {
    const AttemptRow& row = history->row();
    if (!row.MayBelongTo(selection.owner)) continue;
    jobs.insert(row.job);
    if (!selection.job.empty() && row.job != selection.job) continue;
    attempts.insert(row.name);
    if (selection.attempt.empty() || row.name == selection.attempt) {
      selected.attempts.push_back(history.get());
    }
  }
  // It may be in what could not be read.
  if (const absl::Status status = selected.stores->status();
      selected.attempts.empty() && !status.ok() && !absl::IsNotFound(status)) {
    return status;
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

absl::Status Selected::Finish() const {
  constexpr size_t kMaxLines = 10;
  const std::vector<Stores::Gap> gaps = stores->Gaps();
  if (stores->IsBroken()) return gaps.front().why;
  for (const Stores::Gap& gap : std::span(gaps).first(std::min(gaps.size(), kMaxLines))) {
    Log(absl::StrCat("this answer is partial: ", gap.why.message()));
  }
  if (gaps.size() > kMaxLines) Log(absl::StrCat(gaps.size() - kMaxLines, " more cannot be read"));
  return absl::OkStatus();
}

void PointTo(const Selection& selection, Home& home) {
  std::string& flags = home.data_flags;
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
  if (const auto archive = ArchiveOf(selection); archive.ok() && *archive) {
    add("--archive", (*archive)->bucket().name());
    home.archived = true;
  }
}

}  // namespace gradwatch::daemon
