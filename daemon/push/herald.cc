#include "daemon/push/herald.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "daemon/archive/archive.h"
#include "daemon/live/own_source.h"
#include "daemon/push/speaker.h"

namespace gradwatch::daemon {

struct Herald::Shared {
  struct Case {
    Ruling ruling;  // What SpeaksAlone says, until the election has a result.
    Election election;
    std::optional<Seconds> next_round;
    std::optional<Seconds> due;  // When `ruling` is given, as it then stands.
    bool is_given = false;
  };

  const std::shared_ptr<Archive> archive;
  const std::shared_ptr<const Node> node;

  std::mutex mutex = {};
  std::condition_variable changed = {};
  std::deque<std::shared_ptr<Case>> cases = {};
  bool is_busy = false;
  bool stopped = false;

  const Case* Find(const Incident& incident) const {
    const auto found = std::find_if(cases.rbegin(), cases.rend(), [&](const auto& each) {
      const Incident& ruled = each->ruling.incident;
      return ruled.HasId(incident.id) && ruled.severity >= incident.severity;
    });
    return found == cases.rend() ? nullptr : found->get();
  }

  // With the origin and the checkpoint that other nodes know.
  Incident WholeStory(const Incident& own) const {
    std::vector<Stores::Source> sources =
        archive->Find({OwnerOrOwn(own.owner), own.job, own.attempt});
    sources.insert(sources.begin(), OwnSource::Of(*node));
    const auto stores = Stores::Open({}, sources);
    if (!stores.ok()) return own;
    History* const attempt = (*stores)->lineage().Find({own.job, own.attempt});
    for (Incident& each : attempt == nullptr ? std::vector<Incident>() : attempt->Incidents()) {
      if (!each.HasId(own.id) || each.severity != own.severity) continue;
      each.other_ids.push_back(std::exchange(each.id, own.id));
      return each;
    }
    return own;
  }

  void HoldRound(Case& one, std::unique_lock<std::mutex>& lock) const {
    using enum Election::Result;
    lock.unlock();
    const absl::StatusOr<Election::Result> result = one.election.Go(archive->bucket());
    lock.lock();
    const bool goes_on = result.ok() && (*result == kOpen || *result == kBeaten);
    one.next_round = goes_on ? std::optional(Now() + one.election.pause()) : std::nullopt;
    // Once this node has spoken, nothing that the archive says can take it back.
    if ((result.ok() && *result == kOpen) || (one.is_given && one.ruling.is_ours)) return;
    const bool has_won = result.ok() && *result == kWon;
    if (one.is_given && !has_won) return;
    if (result.ok()) one.ruling = {one.ruling.incident, has_won, /*is_elected=*/true};
    one.due = Now() + (has_won ? kPatience : 0);
    if (!has_won) return;
    const Incident own = one.ruling.incident;
    lock.unlock();
    Incident whole = WholeStory(own);
    lock.lock();
    if (!one.due) return;
    one.ruling.incident = std::move(whole);
    one.due = Now();
  }

  void Run() {
    std::unique_lock lock(mutex);
    while (!stopped) {
      const auto when = [](const auto& each) { return each->next_round.value_or(INFINITY); };
      const auto next = std::ranges::min_element(cases, {}, when);
      if (next == cases.end() || !(*next)->next_round) {
        changed.wait(lock);
      } else if (const Seconds wait = when(*next) - Now(); wait > 0) {
        changed.wait_for(lock, std::chrono::duration<double>(wait));
      } else {
        const std::shared_ptr<Case> one = *next;
        is_busy = true;
        HoldRound(*one, lock);
        is_busy = false;
      }
    }
  }
};

Herald::Herald(std::unique_ptr<Bucket> bucket, std::shared_ptr<const Node> node, bool has_listeners)
    : shared_(new Shared{bucket ? std::make_shared<Archive>(std::move(bucket)) : nullptr,
                         std::move(node)}),
      has_listeners_(has_listeners) {
  if (shared_->archive) thread_ = std::thread([shared = shared_] { shared->Run(); });
}

Herald::~Herald() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(shared_->mutex);
  shared_->stopped = true;
  shared_->changed.notify_all();
  const bool is_busy = shared_->is_busy;
  lock.unlock();
  is_busy ? thread_.detach() : thread_.join();
}

void Herald::Submit(const Incident& incident, Seconds now) {
  Ruling alone{incident, true};
  std::optional<Election> election;
  shared_->node->Inspect([&](const Node::View& view) {
    const auto job = view.jobs.find(Job::KeyOf(incident.job, incident.owner));
    const Attempt* const attempt =
        job == view.jobs.end() ? nullptr : job->second.Find(incident.attempt);
    if (attempt == nullptr) return;
    alone.is_ours = SpeaksAlone(incident, *attempt);
    if (Elects(*attempt)) election.emplace(incident, *attempt, has_listeners_);
  });
  const std::lock_guard lock(shared_->mutex);
  auto& cases = shared_->cases;
  if (cases.size() >= kMaxCases && !cases.front()->due) cases.pop_front();
  if (!election || cases.size() >= kMaxCases) return at_once_.push_back(std::move(alone));
  cases.push_back(std::make_shared<Shared::Case>(
      Shared::Case{std::move(alone), *election, now, now + election->pause() + kPatience}));
  shared_->changed.notify_all();
}

std::vector<Herald::Ruling> Herald::TakeRulings(Seconds now) {
  std::vector<Ruling> rulings = std::exchange(at_once_, {});
  const std::lock_guard lock(shared_->mutex);
  for (const auto& each : shared_->cases) {
    if (!each->due || *each->due > now) continue;
    each->due.reset();
    each->is_given = true;
    rulings.push_back(each->ruling);
  }
  return rulings;
}

bool Herald::IsOpen(const Incident& incident) const {
  const std::lock_guard lock(shared_->mutex);
  const Shared::Case* const found = shared_->Find(incident);
  return found != nullptr && found->due.has_value();
}

std::optional<Herald::Ruling> Herald::RulingOn(const Incident& incident) const {
  const std::lock_guard lock(shared_->mutex);
  const Shared::Case* const found = shared_->Find(incident);
  return found == nullptr ? std::nullopt : std::optional(found->ruling);
}

bool Herald::idle() const {
  const std::lock_guard lock(shared_->mutex);
  return at_once_.empty() && std::ranges::none_of(shared_->cases, [](const auto& each) {
           return each->due.has_value();
         });
}

}  // namespace gradwatch::daemon
