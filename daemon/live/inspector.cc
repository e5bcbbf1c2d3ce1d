#include "daemon/live/inspector.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "base/clock.h"
#include "daemon/store/inspection.h"

namespace gradwatch::daemon {
namespace {

// For one look, and for all the looks of one second together.
constexpr Seconds kLongestWait = 0.25;
constexpr Seconds kGiveUpAfter = 3;
// An answer holds for a moment, and longer where it was slow to get: every node asks.
constexpr Seconds kShortestLife = 0.1;
constexpr double kLifeOverCost = 200;
constexpr Seconds kLongestLife = 30;
constexpr size_t kMaxAnswers = 8 * kMaxCheckpoints;

}  // namespace

struct Inspector::State {
  using Key = std::tuple<std::string, Checkpoint::State, uint64_t>;
  struct Answer {
    std::optional<Condition> condition;
    Seconds holds_until = 0;
    std::optional<Seconds> asked_at;
  };

  static Key KeyOf(const Checkpoint& each) { return {each.path, each.state, each.seal.hash}; }

  std::mutex mutex;
  std::condition_variable changed;
  std::map<Key, Answer> answers;
  std::deque<Checkpoint> questions;
  bool running = false;
  bool ended = false;
  Seconds patience = kLongestWait;
  Seconds patience_at = Now();

  void Run() {
    Inspection inspect;
    std::unique_lock lock(mutex);
    while (changed.wait(lock, [&] { return ended || !questions.empty(); }), !ended) {
      const Checkpoint checkpoint = questions.front();
      lock.unlock();
      const Seconds start = Now();
      const Condition condition = inspect(checkpoint);
      const Seconds life = std::clamp(kLifeOverCost * (Now() - start), kShortestLife, kLongestLife);
      lock.lock();
      // The first look also reads the files, which the next need not.
      Answer& answer = answers[KeyOf(checkpoint)];
      answer = {condition, Now() + (answer.condition ? life : kShortestLife)};
      questions.pop_front();
      changed.notify_all();
    }
  }
};

Inspector::Inspector() : state_(std::make_shared<State>()) {}

Inspector::~Inspector() {
  const std::lock_guard lock(state_->mutex);
  state_->ended = true;
  state_->changed.notify_all();
}

Condition Inspector::Look(const Checkpoint& checkpoint) {
  if (checkpoint.is_url()) return Condition::kUnchecked;
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.questions.size() >= kMaxAnswers) return Condition::kUnchecked;
  if (state.answers.size() >= kMaxAnswers) {
    std::erase_if(state.answers, [](const auto& entry) { return !entry.second.asked_at; });
  }
  const State::Key key = State::KeyOf(checkpoint);
  const Seconds now = Now();
  if (State::Answer& answer = state.answers[key]; now >= answer.holds_until && !answer.asked_at) {
    if (!std::exchange(state.running, true))
      std::thread([shared = state_] { shared->Run(); }).detach();
    answer.asked_at = now;
    state.questions.push_back(checkpoint);
    state.changed.notify_all();
    const Seconds earned = kLongestWait * (now - std::exchange(state.patience_at, now));
    state.patience = std::min(state.patience + earned, kLongestWait);
    state.changed.wait_for(lock, std::chrono::duration<double>(state.patience),
                           [&] { return !state.answers[key].asked_at; });
    state.patience -= Now() - now;
  }
  const State::Answer& answer = state.answers[key];
  if (!answer.asked_at) return answer.condition.value_or(Condition::kBeingChecked);
  if (answer.condition > Condition::kUnchecked) return *answer.condition;
  if (now - *answer.asked_at > kGiveUpAfter) return Condition::kUnchecked;
  return answer.holds_until > 0 ? *answer.condition : Condition::kBeingChecked;
}

void Inspector::Invalidate() {
  const std::lock_guard lock(state_->mutex);
  for (auto& [key, answer] : state_->answers) {
    if (answer.condition <= Condition::kUnchecked) answer.holds_until = 0;
  }
}

}  // namespace gradwatch::daemon
