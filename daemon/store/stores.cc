#include "daemon/store/stores.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/store/inspection.h"
#include "daemon/store/schema.h"

namespace gradwatch::daemon {
namespace {

namespace fs = std::filesystem;

absl::Status InStore(const std::string& path, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("cannot read ", path, ": ", status.message())};
}

void AddStoreIn(const fs::path& folder, std::vector<Stores::Source>& sources) {
  const fs::path path = fs::absolute(folder / kStoreFile);
  std::error_code error;
  if (fs::exists(path, error)) {
    sources.push_back({path, [path] { return OpenFileSource(path); }});
  } else if (error ? folder.filename() != "lost+found" : fs::exists(folder / kRecordFile, error)) {
    sources.push_back(Stores::Source::Unreadable(
        path, absl::UnavailableError(error ? error.message() : "it is missing")));
  }
}

void AddStoresUnder(const std::string& folder, std::vector<Stores::Source>& sources) {
  std::error_code error;
  std::set<fs::path> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    entries.insert(entry.path());
  }
  if (error) {
    const bool missing = error == std::errc::no_such_file_or_directory;
    sources.push_back(Stores::Source::Unreadable(
        "the data folder " + folder,
        {missing ? absl::StatusCode::kNotFound : absl::StatusCode::kUnavailable, error.message()}));
  }
  for (const fs::path& entry : entries) AddStoreIn(entry, sources);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Stores>> Stores::Open(const std::vector<std::string>& folders,
                                                     const std::vector<Source>& others,
                                                     Inspect inspect) {
  std::vector<Source> sources;
  for (const std::string& folder : folders) {
    const size_t found = sources.size();
    AddStoreIn(folder, sources);
    AddStoresUnder(folder, sources);
    if (sources.size() > found) continue;
    sources.push_back(Source::Unreadable(
        "the data folder " + folder,
        absl::NotFoundError(
            "there is no gradwatch data in it; give --data the folder that the daemon used")));
  }
  sources.insert(sources.end(), others.begin(), others.end());
  auto stores = std::make_unique<Stores>();
  stores->lineage_ = std::make_unique<Lineage>(stores->attempts_, stores->by_name_, sources.size(),
                                               inspect ? std::move(inspect) : Inspection());
  // With more stores than stay open, incidents are read at once, or each store would have to be
  // opened again for each attempt.
  const bool with_incidents = sources.size() > stores->pool_.max_open();
  for (const Source& source : sources) stores->Add(source, with_incidents);
  if (!sources.empty() && std::ranges::none_of(stores->readers_, &Opened::answered)) {
    const std::vector<Gap> gaps = stores->Gaps();
    const auto worst = std::ranges::find_if_not(gaps, absl::IsNotFound, &Gap::why);
    return (worst == gaps.end() ? gaps.front() : *worst).why;
  }
  stores->Order();
  return stores;
}

absl::StatusOr<std::unique_ptr<Stores>> Stores::OpenAround(const std::string& folder,
                                                           const Source& own,
                                                           const Inspect& inspect,
                                                           std::vector<Source> others) {
  AddStoresUnder(folder, others);
  others.push_back(own);
  return Open({}, others, inspect);
}

void Stores::Add(const Source& source, bool with_incidents) {
  Opened& opened =
      readers_.emplace_back(Opened{source, std::make_unique<Reader>(pool_.Add(source.open))});
  Reader& reader = *opened.reader;
  History* previous = nullptr;
  const std::vector<AttemptRow> rows = reader.Attempts();
  std::map<int64_t, Start> starts = reader.Starts();
  opened.status = reader.TakeStatus();
  opened.answered = opened.status.ok();
  if (!opened.answered) return;
  for (const AttemptRow& row : rows) {
    History*& history = by_name_[{row.job, row.name}];
    if (history == nullptr) history = attempts_.emplace_back(std::make_unique<History>()).get();
    history->lineage_ = lineage_.get();
    const auto start = starts.find(row.id);
    history->AddPart(
        {&reader, row,
         start == starts.end() ? std::nullopt : std::optional(std::move(start->second)),
         source.archived, source.peers});
    if (with_incidents && !source.archived) history->ReadIncidents();
    if (previous != nullptr) history->stored_after_.push_back(previous);
    previous = history;
  }
}

void Stores::Order() {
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
  std::map<std::string_view, std::vector<History*>> latest;  // One for each owner.
  for (const auto& history : attempts_) {
    std::vector<History*>& namesakes = latest[history->row().job];
    std::erase_if(namesakes, [&](History* previous) {
      const bool is_followed = previous->row().HasJobOf(history->row());
      if (is_followed) previous->NoteNextAttempt(*history);
      return is_followed;
    });
    namesakes.push_back(history.get());
  }
}

// Depth first, so that each comes after all that it is known to follow.
void Stores::Sort() {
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

std::vector<Stores::Gap> Stores::Gaps() {
  std::vector<Gap> gaps;
  for (Opened& each : readers_) {
    each.status.Update(each.reader->TakeStatus());
    if (each.status.ok()) continue;
    gaps.push_back({InStore(each.source.name, each.status), each.source.dispensable});
  }
  return gaps;
}

absl::Status Stores::status() {
  const std::vector<Gap> gaps = Gaps();
  const auto first = std::ranges::find(gaps, false, &Gap::dispensable);
  return first == gaps.end() ? absl::OkStatus() : first->why;
}

bool Stores::IsBroken() {
  return !Gaps().empty() && std::ranges::none_of(readers_, [](const Opened& each) {
    return each.status.ok() || (each.answered && each.source.archived);
  });
}

}  // namespace gradwatch::daemon
