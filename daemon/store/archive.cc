#include "daemon/store/archive.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "daemon/store/inspection.h"
#include "daemon/store/schema.h"

namespace gradwatch::daemon {
namespace {

namespace fs = std::filesystem;

absl::Status InStore(const std::string& path, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("cannot read ", path, ": ", status.message())};
}

absl::Status AddStoreIn(const fs::path& folder, std::vector<Archive::Source>& sources) {
  const fs::path path = fs::absolute(folder / kStoreFile);
  std::error_code error;
  if (fs::exists(path, error)) {
    sources.push_back({path, [path] { return OpenFileSource(path); }});
  } else if (error ? folder.filename() != "lost+found" : fs::exists(folder / kRecordFile, error)) {
    return InStore(path, absl::UnavailableError(error ? error.message() : "it is missing"));
  }
  return absl::OkStatus();
}

absl::Status AddStoresUnder(const std::string& folder, std::vector<Archive::Source>& sources) {
  std::error_code error;
  std::set<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    entries.insert(entry.path());
  }
  if (error) {
    const bool missing = error == std::errc::no_such_file_or_directory;
    return InStore(
        "the data folder " + folder,
        {missing ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable, error.message()});
  }
  absl::Status status;
  for (const fs::path& entry : entries) status.Update(AddStoreIn(entry, sources));
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Archive>> Archive::Open(const std::vector<std::string>& folders,
                                                       const std::vector<Source>& others,
                                                       Inspect inspect) {
  std::vector<Source> sources;
  for (const std::string& folder : folders) {
    const size_t found = sources.size();
    GW_RETURN_IF_ERROR(AddStoreIn(folder, sources));
    GW_RETURN_IF_ERROR(AddStoresUnder(folder, sources));
    if (sources.size() > found) continue;
    return absl::NotFoundError(absl::StrCat("there is no gradwatch data in ", folder,
                                            "; give --data the folder that the daemon used"));
  }
  sources.insert(sources.end(), others.begin(), others.end());
  auto archive = std::make_unique<Archive>();
  archive->lineage_ =
      std::make_unique<Lineage>(archive->attempts_, archive->by_name_, sources.size(),
                                inspect ? std::move(inspect) : Inspection());
  // Or each store would have to be opened again for each attempt.
  const bool with_incidents = sources.size() > archive->pool_.max_open();
  for (const Source& source : sources) GW_RETURN_IF_ERROR(archive->Add(source, with_incidents));
  archive->Order();
  return archive;
}

absl::StatusOr<std::unique_ptr<Archive>> Archive::OpenAround(const std::string& folder,
                                                             const Source& own,
                                                             const Inspect& inspect) {
  std::vector<Source> sources;
  AddStoresUnder(folder, sources).IgnoreError();
  sources.push_back(own);
  auto archive = Open({}, sources, inspect);
  return archive.ok() || sources.size() == 1 ? std::move(archive) : Open({}, {own}, inspect);
}

absl::Status Archive::Add(const Source& source, bool with_incidents) {
  Reader& reader =
      *readers_.emplace_back(source.name, std::make_unique<Reader>(pool_.Add(source.open))).second;
  History* previous = nullptr;
  const std::vector<AttemptRow> rows = reader.Attempts();
  std::map<int64_t, Start> starts = reader.Starts();
  for (const AttemptRow& row : rows) {
    History*& history = by_name_[{row.job, row.name}];
    if (history == nullptr) history = attempts_.emplace_back(std::make_unique<History>()).get();
    history->lineage_ = lineage_.get();
    const auto start = starts.find(row.id);
    history->AddPart(
        {&reader, row,
         start == starts.end() ? std::nullopt : std::optional(std::move(start->second))});
    if (with_incidents) history->ReadIncidents();
    if (previous != nullptr) history->stored_after_.push_back(previous);
    previous = history;
  }
  return InStore(source.name, reader.TakeStatus());
}

void Archive::Order() {
  std::ranges::stable_sort(attempts_, {}, [](const auto& each) { return each->row().started; });
  Sort();
  // Nodes' clocks differ, so an attempt may seem to have begun before the one that it resumed.
  if (readers_.size() > 1 && attempts_.size() > 1) {
    for (const auto& history : attempts_) {
      if (History* const parent = lineage_->ParentOf(*history))
        history->stored_after_.push_back(parent);
    }
    Sort();
  }
  std::map<std::string_view, History*> latest;
  for (const auto& history : attempts_) {
    if (History* const previous = std::exchange(latest[history->row().job], history.get())) {
      previous->NoteNextAttempt(*history);
    }
  }
}

// Depth first, so that each comes after all that it is known to follow.
void Archive::Sort() {
  std::set<const History*> met;
  size_t places = 0;
  for (const auto& history : attempts_) {
    if (!met.insert(history.get()).second) continue;
    for (std::vector<std::pair<History*, size_t>> path = {{history.get(), 0}}; !path.empty();) {
      auto& [last, visited] = path.back();
      if (visited == last->stored_after_.size()) {
        last->place_ = places++;
        path.pop_back();
      } else if (History* const before = last->stored_after_[visited++];
                 met.insert(before).second) {
        path.emplace_back(before, 0);
      }
    }
  }
  std::ranges::sort(attempts_, {}, [](const auto& each) { return each->place_; });
}

absl::Status Archive::TakeStatus() {
  absl::Status status;
  for (const auto& [path, reader] : readers_) status.Update(InStore(path, reader->TakeStatus()));
  return status;
}

}  // namespace gradwatch::daemon
