#include "daemon/live/archiver.h"

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file_lock.h"
#include "base/log.h"
#include "daemon/archive/upload.h"
#include "daemon/live/own_source.h"

namespace gradwatch::daemon {
namespace {

// This hash changes only when a reader would learn something, and not with each step of an
// incident.
uint64_t NewsOf(std::span<const Incident> incidents) {
  std::string news;
  for (const Incident& each : incidents) {
    if (each.severity == Severity::kInfo) continue;
    absl::StrAppend(&news, each.id, static_cast<int>(each.severity), each.open, each.healed,
                    each.harmful, each.first.sequence, each.origin.heard, each.awaits_rerun(),
                    each.rerun.has_value(), each.spikes);
  }
  return StableHash(news);
}

uint64_t NewsOf(const Attempt& attempt, uint64_t of_incidents, Head::State state) {
  constexpr size_t kSavesThatChange = 4;
  const std::span<const Save> saves = attempt.saves();
  const std::optional<Start>& start = attempt.start();
  const bool suspects_save =
      start && start->suspect && !saves.empty() && start->suspect < saves.back().sequence;
  std::string news = absl::StrCat(
      of_incidents, static_cast<int>(state), static_cast<int>(attempt.row().end), start.has_value(),
      suspects_save, attempt.roster().ranks().size(), " ", saves.size());
  for (const Save& each : saves.last(std::min(saves.size(), kSavesThatChange))) {
    absl::StrAppend(&news, each.path, each.step, static_cast<int>(each.state), each.declarers,
                    each.seal.hash);
  }
  return StableHash(news);
}

}  // namespace

struct Archiver::Shared {
  struct Task {
    std::shared_ptr<Upload> upload;
    Head::State state = Head::State::kLeft;
    std::set<std::string> reported = {};
    bool is_due = true;
    bool is_settled = true;  // No more will be asked, unless the attempt wakes.
    bool is_noted = false;   // Whether the owed folder has a note of the task.
  };

  const std::unique_ptr<Bucket> bucket;
  const std::shared_ptr<const Node> node;
  const std::string owed_folder =
      std::filesystem::path(node->store_path()).replace_filename(kOwedFolder);

  std::mutex mutex = {};
  std::condition_variable changed = {};
  std::map<Key, Task> tasks = {};
  bool is_writing = false;
  bool hurried = false;
  bool stopped = false;

  static std::string NoteOf(const Key& key) {
    return absl::StrCat(absl::Hex(StableHash(key.first + "\n" + key.second)));
  }

  void ReadOwed() {
    const std::unique_ptr<Bucket> owed = FolderBucket(owed_folder);
    for (const std::string& name : owed->List("", kMaxOwed).value_or(std::vector<std::string>())) {
      const std::vector<std::string> lines = absl::StrSplit(owed->Get(name).value_or(""), '\n');
      if (lines.size() != 3 || lines[0] != bucket->name()) continue;
      tasks[{lines[1], lines[2]}] = {std::make_shared<Upload>(lines[1], lines[2], false)};
    }
  }

  absl::Status Write(const Key& key, const Task& task) {
    const std::unique_ptr<Bucket> owed = FolderBucket(owed_folder);
    if (!task.is_noted && MakeFolder(owed_folder).ok()) {
      owed->Put(NoteOf(key), absl::StrCat(bucket->name(), "\n", key.first, "\n", key.second))
          .IgnoreError();
    }
    OwnSource store(*node);
    absl::Status status = task.upload->Write(store, *bucket, task.state, task.reported);
    if (absl::IsNotFound(status)) status = absl::OkStatus();
    if (status.ok() && task.is_settled) owed->Delete(NoteOf(key)).IgnoreError();
    return status;
  }

  void Count(const absl::Status& status) const {
    Counters& counters = node->counters();
    ++(status.ok() ? counters.archive_writes : counters.archive_failures);
    if (counters.archive_fails.exchange(!status.ok()) == !status.ok()) return;
    Log(status.ok()
            ? absl::StrCat("writing the archive ", bucket->name(), " again")
            : absl::StrCat("cannot write the archive ", bucket->name(), ": ", status.message(),
                           ". Training and alerts go on, and the daemon will catch up."));
  }

  void Run() {
    constexpr Seconds kFirstRetry = 0.5;
    const auto is_due = [](const auto& entry) { return entry.second.is_due; };
    std::unique_lock lock(mutex);
    Key last;
    for (Seconds retry = 0;;) {
      const bool was_hurried = hurried;
      changed.wait_for(lock, std::chrono::duration<double>(retry),
                       [&] { return stopped || hurried != was_hurried; });
      changed.wait(lock, [&] { return stopped || std::ranges::any_of(tasks, is_due); });
      if (stopped) return;
      // In turn, so that one attempt which cannot be written keeps no other waiting.
      auto next = std::find_if(tasks.upper_bound(last), tasks.end(), is_due);
      if (next == tasks.end()) next = std::ranges::find_if(tasks, is_due);
      last = next->first;
      const Task task = next->second;
      next->second.is_due = false;
      is_writing = true;

      lock.unlock();
      const absl::Status status = Write(last, task);
      Count(status);
      lock.lock();

      is_writing = false;
      next->second.is_noted = !(status.ok() && task.is_settled);
      next->second.is_due |= !status.ok();
      if (!next->second.is_due && task.is_settled) tasks.erase(next);
      retry = status.ok()
                  ? 0
                  : std::clamp(2 * retry, kFirstRetry, hurried ? kFirstRetry : kLongestRetry);
      changed.notify_all();
    }
  }
};

Archiver::Archiver(std::unique_ptr<Bucket> bucket, std::shared_ptr<const Node> node)
    : shared_(new Shared{std::move(bucket), std::move(node)}) {
  shared_->node->counters().has_archive = true;
  shared_->ReadOwed();
  for (const auto& [key, task] : shared_->tasks) seen_[key] = {};
  thread_ = std::thread([shared = shared_] { shared->Run(); });
}

Archiver::~Archiver() {
  const bool is_idle = idle();
  std::unique_lock lock(shared_->mutex);
  shared_->stopped = true;
  shared_->changed.notify_all();
  const bool is_free = shared_->changed.wait_for(lock, std::chrono::milliseconds(200),
                                                 [&] { return !shared_->is_writing; });
  lock.unlock();
  is_free ? thread_.join() : thread_.detach();
  if (is_idle) return;
  Log(absl::StrCat("ending before the archive ", shared_->bucket->name(),
                   " has everything. The next daemon with this data folder will add the rest."));
}

void Archiver::Tick(Seconds now) {
  constexpr Seconds kKilledWithin = 120;
  constexpr Seconds kAfterNews = 3;
  if (now - ticked_at_ < kNewsEvery) return;
  ticked_at_ = now;
  const Head::State state = told_to_stop_at_ && now - *told_to_stop_at_ < kKilledWithin
                                ? Head::State::kToldToStop
                                : Head::State::kRunning;
  std::map<Key, Seen> known = std::exchange(seen_, {});
  std::vector<std::tuple<Key, bool, bool>> due;  // Whether each is new, and whether it rests.
  shared_->node->Inspect([&](const Node::View& view) {
    for (const auto& [name, job] : view.jobs) {
      for (const auto& attempt : job.attempts()) {
        const AttemptRow& row = attempt->row();
        const Key key(row.job, row.name);
        const bool is_known = known.contains(key);
        if (!is_known && !attempt->was_joined()) continue;
        Seen& seen = seen_[key] = known[key];
        if (std::exchange(seen.revision, attempt->revision()) != attempt->revision()) {
          seen.of_incidents = NewsOf(attempt->incidents());
        }
        const uint64_t news =
            NewsOf(*attempt, seen.of_incidents + (attempt->resting() ? 1 : 0), state);
        const bool has_news = news != seen.news;
        if (!has_news && (row.updated == seen.updated ||
                          now - seen.asked_at < (seen.owes_steps ? kAfterNews : kStepsEvery))) {
          continue;
        }
        seen = {seen.revision, seen.of_incidents, news, row.updated, now, has_news};
        due.emplace_back(key, !is_known && attempt->began_here(), attempt->resting());
      }
    }
  });
  const std::lock_guard lock(shared_->mutex);
  for (const auto& [key, is_new, rests] : due) {
    if (!shared_->tasks.contains(key) && shared_->tasks.size() >= kMaxOwed) {
      ++shared_->node->counters().archive_failures;
      continue;
    }
    Shared::Task& task = shared_->tasks[key];
    if (!task.upload) task.upload = std::make_shared<Upload>(key.first, key.second, is_new);
    task.state = rests ? Head::State::kLeft : state;
    task.is_settled = rests;
    task.is_due = true;
    shared_->changed.notify_all();
  }
}

void Archiver::NoteReported(const Incident& incident) {
  const std::lock_guard lock(shared_->mutex);
  Shared::Task& task = shared_->tasks[{incident.job, incident.attempt}];
  if (!task.upload) task.upload = std::make_shared<Upload>(incident.job, incident.attempt, false);
  task.reported.insert(incident.id);
  task.is_due = true;
  shared_->changed.notify_all();
}

void Archiver::Finish() {
  ticked_at_ = 0;
  Tick(Now());
  const std::lock_guard lock(shared_->mutex);
  for (auto& [key, task] : shared_->tasks) {
    task.state = Head::State::kLeft;
    task.is_due = true;
  }
  shared_->hurried = true;
  shared_->changed.notify_all();
}

bool Archiver::idle() const {
  const std::lock_guard lock(shared_->mutex);
  return !shared_->is_writing &&
         std::ranges::none_of(shared_->tasks, [](const auto& each) { return each.second.is_due; });
}

}  // namespace gradwatch::daemon
