#include "shim/send/sealer.h"

#include <fcntl.h>

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "base/clock.h"
#include "shim/send/thread.h"

namespace gradwatch::shim {
namespace {

constexpr Seconds kFirstPause = 0.02;
constexpr Seconds kLongestPause = 1;
constexpr Seconds kGiveUpAfter = 600;  // With no change in the files.
constexpr size_t kMaxFollowed = 64;
constexpr double kFileClockLag = 0.01;

int64_t Nanoseconds(double time) { return static_cast<int64_t>(time * 1e9); }

// Whether this process is writing under `path`, as a thread that saves in the background does.
bool IsOpenForWriting(const std::string& path) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    std::error_code closed;
    const std::string file = read_symlink(entry->path(), closed);
    int fd = 0;
    if ((file == path || file.starts_with(path + "/")) &&
        absl::SimpleAtoi(entry->path().filename().string(), &fd)) {
      const int flags = fcntl(fd, F_GETFL);
      if (flags >= 0 && (flags & O_ACCMODE) != O_RDONLY) return true;
    }
  }
  return false;
}

// The latest save to one path.
struct Followed {
  Checkpoint checkpoint;
  uint64_t turn = 0;  // Rises whenever the job says more of it.
  int64_t since = 0;  // Files that have not changed after this are an earlier save's.
  std::optional<Seal> replaces;
  bool held = false;
  bool awaits_vote = false;
  std::optional<int64_t> voted;  // What changes after this is not of this save.
  std::optional<Seconds> due;
  Seconds pause = kFirstPause;
  Seconds last_change = Now();
  int64_t last_seen = 0;

  bool writing() const { return checkpoint.state == Checkpoint::State::kWriting; }
  void Wake() {
    ++turn;
    due = 0;
    pause = kFirstPause;
    last_change = Now();
  }
};

// Returns whether there is news for the daemon.
bool Look(Followed& save) {
  Checkpoint& checkpoint = save.checkpoint;
  const bool first_look = checkpoint.file_system == 0;
  if (first_look) checkpoint.file_system = FileSystemOf(checkpoint.path);
  if (save.held) return first_look;
  const absl::StatusOr<Listing> files = Listing::Of(checkpoint.path);
  if (!files.ok()) return first_look;
  const int64_t changed = files->changed();
  if (std::exchange(save.last_seen, changed) != changed) save.last_change = Now();
  // The file system's clock is coarse, so the first look does not go by it alone.
  if (save.writing() ? save.replaces && changed <= save.since && !first_look
                     : (changed == checkpoint.changed && files->bytes() == checkpoint.bytes) ||
                           changed > save.voted.value_or(INT64_MAX)) {
    return first_look;
  }
  if (!files->LooksComplete(save.since) || IsOpenForWriting(checkpoint.path)) return first_look;
  const absl::StatusOr<Seal> seal = files->MakeSeal();
  if (!seal.ok() || Listing::Of(checkpoint.path) != files ||
      (changed <= save.since && save.replaces == *seal)) {
    return first_look;
  }
  checkpoint.Absorb({.state = Checkpoint::State::kSealed,
                     .seal = *seal,
                     .changed = changed,
                     .bytes = files->bytes()});
  return true;
}

}  // namespace

struct Sealer::State {
  Mailbox* mailbox;  // Null after Close.
  const bool has_peers;
  const int64_t began = Nanoseconds(WallTime() - kFileClockLag);
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::string, Followed> saves;
  bool running = false;

  void Run() {
    std::unique_lock lock(mutex);
    while (mailbox != nullptr) {
      const auto next = std::ranges::min_element(
          saves, {}, [](const auto& entry) { return entry.second.due.value_or(INFINITY); });
      if (const Seconds wait = next->second.due.value_or(INFINITY) - Now(); wait > 0) {
        changed.wait_for(lock, std::chrono::duration<double>(std::min(wait, kGiveUpAfter)));
        continue;
      }
      Followed save = next->second;
      lock.unlock();
      const bool news = Look(save);
      lock.lock();
      if (news && mailbox != nullptr) mailbox->Post(save.checkpoint);
      Settle(std::move(save));
      changed.notify_all();
    }
  }

  void Settle(Followed save) {
    const auto known = saves.find(save.checkpoint.path);
    if (known == saves.end() || !known->second.checkpoint.IsSameSave(save.checkpoint)) return;
    if (known->second.turn != save.turn) return known->second.checkpoint.Absorb(save.checkpoint);
    save.due.reset();
    if (save.writing() && !save.held && Now() - save.last_change < kGiveUpAfter) {
      save.due = Now() + std::exchange(save.pause, std::min(1.5 * save.pause, kLongestPause));
    }
    save.awaits_vote = known->second.awaits_vote;
    known->second = std::move(save);
  }
};

Sealer::Sealer(Mailbox& mailbox, bool has_peers)
    : state_(new State{.mailbox = &mailbox, .has_peers = has_peers}) {}

Sealer::~Sealer() { Close(); }

void Sealer::Add(Checkpoint checkpoint, bool held) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.mailbox == nullptr) return;
  const std::string path = checkpoint.path;
  if (state.saves.size() == kMaxFollowed && !state.saves.contains(path)) {
    state.saves.erase(std::ranges::min_element(
        state.saves, {}, [](const auto& entry) { return entry.second.checkpoint.sequence; }));
  }
  Followed& save = state.saves[path];
  if (!save.checkpoint.IsSameSave(checkpoint)) {
    const Checkpoint earlier = save.checkpoint;
    save = {.checkpoint = std::move(checkpoint), .since = std::max(state.began, earlier.changed)};
    if (earlier.state == Checkpoint::State::kSealed) save.replaces = earlier.seal;
  }
  save.held = held;
  save.awaits_vote = state.has_peers;
  save.Wake();
  if (!std::exchange(state.running, true)) {
    StartThread("gradwatch-seal", [shared = state_] { shared->Run(); }).detach();
  }
  state.changed.notify_all();
  state.changed.wait_for(lock, kHeadStart, [&] { return save.due != 0.0; });
}

void Sealer::Release(const std::string& path) {
  const std::lock_guard lock(state_->mutex);
  const auto save = state_->saves.find(path);
  if (save == state_->saves.end() || !std::exchange(save->second.held, false)) return;
  save->second.Wake();
  state_->changed.notify_all();
}

void Sealer::NoteVote(uint64_t sequence, double time) {
  const std::lock_guard lock(state_->mutex);
  for (auto& [path, save] : state_->saves) {
    if (!save.awaits_vote || save.checkpoint.sequence >= static_cast<int64_t>(sequence)) continue;
    save.awaits_vote = false;
    save.voted = Nanoseconds(time);
    save.Wake();
    state_->changed.notify_all();
  }
}

void Sealer::Close() {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.mailbox == nullptr) return;
  for (auto& [path, save] : state.saves) {
    if (save.due) save.Wake();
  }
  state.changed.notify_all();
  state.changed.wait_for(lock, std::chrono::seconds(1), [&] {
    return std::ranges::none_of(state.saves,
                                [](auto& each) { return each.second.due.has_value(); });
  });
  state.mailbox = nullptr;
  state.changed.notify_all();
}

}  // namespace gradwatch::shim
