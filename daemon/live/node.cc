#include "daemon/live/node.h"

#include <malloc.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/text.h"

namespace gradwatch::daemon {
namespace {

// Whether its rank has opened no newer stream.
bool IsCurrent(const Node::Connection& connection) {
  return connection.attempt->roster().ranks().at(connection.rank).stream == connection.stream;
}

}  // namespace

Node::Node(std::unique_ptr<Store> store, Config config, Listener listener, Seconds now,
           std::string archive)
    : store_(std::move(store)),
      heritage_(std::move(archive), store_->folder()),
      config_(std::move(config)),
      listener_(std::move(listener)),
      last_tick_(now) {
  const Seconds start = Now();
  std::vector<AttemptRow> rows = store_->reader().Attempts();
  store_->reader().TakeStatus().IgnoreError();  // The first commit meets the same damage, and logs.
  // The stores are held open, so that the attempts do not each open them to read their lines.
  const auto stores =
      store_->OpenStores([this](const Checkpoint& each) { return inspector_.Look(each); });
  const double wall = WallTime();
  std::erase_if(rows, [&](const AttemptRow& row) { return wall - row.updated > kForgetAfter; });
  for (size_t i = rows.size() - std::min(rows.size(), kMaxAttempts); i < rows.size(); ++i) {
    if (std::optional<AttemptRow> row = store_->FindAttempt(rows[i].job, rows[i].name)) {
      jobs_[Job::KeyOf(rows[i].job, rows[i].owner)].Add(
          std::make_unique<Attempt>(*std::move(row), context_, config_.For(rows[i].job), now));
    }
  }
  DropOldDetail();
  Excuse(now, now + (Now() - start));
}

std::vector<Attempt*> Node::Attempts() const {
  std::vector<Attempt*> attempts;
  for (const auto& [name, job] : jobs_) {
    for (const auto& attempt : job.attempts()) attempts.push_back(attempt.get());
  }
  return attempts;
}

void Node::Transact(Attempt& attempt, Seconds now, const std::function<void()>& change) {
  const Seconds start = Now();
  const bool rested = attempt.resting();
  store_->Begin();
  change();
  if (rested && !attempt.resting()) Excuse(now, now + (Now() - start));  // Waking takes a while.
  const std::vector<Attempt::Change> changed = attempt.Save(now);
  attempt.OnCommit(store_->Commit());
  for (const auto& [incident, is_new] : changed) listener_(*incident, is_new);
}

absl::StatusOr<Attempt*> Node::FindOrAdd(const Hello& hello, Seconds now) {
  const auto key_hash = static_cast<int64_t>(StableHash(hello.key));
  const absl::Status wrong_key = absl::PermissionDeniedError("the attempt belongs to another job");
  std::vector<const Attempt*> idle;
  size_t attempts = 0;
  for (const auto& [name, job] : jobs_) {
    for (const auto& attempt : job.attempts()) {
      if (attempt->row().job == hello.job && attempt->row().name == hello.attempt) {
        if (attempt->row().key_hash != key_hash) return wrong_key;
        return attempt.get();
      }
      ++attempts;
      if (!connections_.contains(attempt.get())) idle.push_back(attempt.get());
    }
  }
  std::optional<AttemptRow> row = store_->FindAttempt(hello.job, hello.attempt);
  if (row && row->key_hash != key_hash) return wrong_key;
  if (attempts >= kMaxAttempts) {
    if (idle.empty()) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a daemon takes at most ", kMaxAttempts, " running jobs"));
    }
    const Attempt* oldest = *std::min_element(idle.begin(), idle.end(), [](auto* a, auto* b) {
      return a->last_heard() < b->last_heard();
    });
    Forget(now, [&](const Attempt& attempt) { return &attempt == oldest; });
  }

  if (!row) {
    row = {.job = hello.job,
           .name = hello.attempt,
           .key_hash = key_hash,
           .node = absl::StrCat(hello.host, "/", hello.rank),
           .world_size = hello.world_size,
           .local_ranks = hello.local_ranks,
           .started = WallTime(),
           .owner = launch_.owner.empty() ? hello.owner : launch_.owner};
    SupersedeAttemptsOf(*row, now);
  }
  Job& job = jobs_[Job::KeyOf(row->job, row->owner)];
  return &job.Add(
      std::make_unique<Attempt>(*std::move(row), context_, config_.For(hello.job), now));
}

void Node::SupersedeAttemptsOf(const AttemptRow& next, Seconds now) {
  const std::string& name = next.job;
  std::vector<AttemptRow> forgotten = store_->UnsettledAttempts(name);
  std::erase_if(forgotten, [&](const AttemptRow& row) { return !row.HasJobOf(next); });
  for (Attempt* const earlier : Attempts()) {
    if (!earlier->row().HasJobOf(next)) continue;
    std::erase_if(forgotten,
                  [&](const AttemptRow& row) { return row.name == earlier->row().name; });
    if (earlier->connected()) {
      if (earlier->row().ended()) continue;
      Log(absl::StrCat("two running jobs are called ", name, ", so they share metrics and alerts. ",
                       "Give each a name of its own, with GRADWATCH_JOB."));
      continue;
    }
    Transact(*earlier, now, [&] {
      // A quick restart must not hide that ranks were lost.
      earlier->StopAwaitingHeritage();
      earlier->Advance(now + Merger::kDeadline);
      if (!earlier->row().ended()) earlier->CheckTime(now + 2 * Rank::kLostAfterClose);
      earlier->Supersede();
    });
    // A launcher may start the ranks again by itself, with the RESUME_FROM of their first start.
    if (launch_.resumes && earlier->began_here() && earlier->row().end != End::kClean &&
        earlier->safe_checkpoint()) {
      launch_.resume_from = earlier->safe_checkpoint()->path;
    }
  }
  for (AttemptRow& row : forgotten) {
    Attempt earlier(std::move(row), context_, config_.For(name), now);
    Transact(earlier, now, [&] {
      earlier.Advance(std::numeric_limits<Seconds>::infinity());
      earlier.Supersede();
    });
  }
}

absl::StatusOr<Node::Connection> Node::Open(const Hello& hello, Seconds now) {
  const std::lock_guard lock(mutex_);
  const absl::StatusOr<Attempt*> attempt = FindOrAdd(hello, now);
  if (!attempt.ok()) return attempt.status();
  absl::Status joined;
  Transact(**attempt, now, [&] { joined = (*attempt)->Join(hello, ++streams_, now); });
  if (!joined.ok()) return joined;
  ++connections_[*attempt];
  return Connection{.attempt = *attempt, .rank = hello.rank, .stream = streams_};
}

absl::Status Node::Deliver(Connection& connection, const Batch& batch,
                           std::vector<StepRecord> steps, Seconds now) {
  const std::lock_guard lock(mutex_);
  if (!IsCurrent(connection)) {
    return absl::AbortedError("this rank has opened a newer stream");
  }
  Attempt& attempt = *connection.attempt;
  absl::Status status;
  Transact(attempt, now, [&] {
    status = attempt.AddTensors(connection.rank, connection.tensors, batch.tensors);
    if (!status.ok()) return;
    connection.tensors += batch.tensors.size();
    attempt.Receive(connection.rank, batch, std::move(steps), now);
    attempt.Advance(now);
  });
  return status;
}

void Node::Close(const Connection& connection, Seconds now) {
  const std::lock_guard lock(mutex_);
  if (IsCurrent(connection)) connection.attempt->Leave(connection.rank, now);
  if (--connections_[connection.attempt] == 0) connections_.erase(connection.attempt);
}

bool Node::AwaitsRanks() const {
  const std::lock_guard lock(mutex_);
  for (const Attempt* const attempt : Attempts()) {
    if (attempt->row().ended()) continue;
    for (const auto& [number, rank] : attempt->roster().ranks()) {
      if (rank.stream == 0 && !rank.goodbye && !rank.Lost(last_tick_)) return true;
    }
  }
  return false;
}

bool Node::AwaitsHeritage() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(Attempts(), &Attempt::awaits_heritage);
}

void Node::Tick(Seconds now) {
  const std::lock_guard lock(mutex_);
  store_->HeedCheck();
  last_tick_ = now;
  for (Attempt* const attempt : Attempts()) {
    if (!attempt->ReviewCheckpoints(now) && attempt->row().ended() && !attempt->unsaved()) continue;
    Transact(*attempt, now, [&] {
      if (attempt->row().ended()) return;
      attempt->Advance(now);
      attempt->CheckTime(now);
    });
  }
  LetIdleAttemptsRest(now);
  Forget(now, [&](const Attempt& attempt) {
    return !connections_.contains(&attempt) && now - attempt.last_heard() > kForgetAfter;
  });
}

void Node::Excuse(Seconds from, Seconds to) {
  for (Attempt* const attempt : Attempts()) {
    if (!attempt->row().ended()) attempt->Excuse(to - from, to);
  }
}

void Node::LetIdleAttemptsRest(Seconds now) {
  bool any = false;
  for (Attempt* const attempt : Attempts()) {
    if (connections_.contains(attempt) || !attempt->CanRest(now)) continue;
    attempt->Rest();
    any = true;
  }
  if (!any) return;
  DropOldDetail();
#ifdef __GLIBC__
  malloc_trim(0);  // Without this, each stream thread's arena keeps what its largest job took.
#endif
}

void Node::DropOldDetail() {
  std::vector<Attempt*> resting = Attempts();
  std::erase_if(resting, [](const Attempt* attempt) { return !attempt->resting(); });
  std::ranges::sort(resting, std::greater(), [](const Attempt* attempt) {
    return std::pair(attempt->last_heard(), attempt->row().id);
  });
  for (size_t i = kMaxDetailed; i < resting.size(); ++i) resting[i]->DropDetail();
}

void Node::ResetClocks(Seconds now) {
  const std::lock_guard lock(mutex_);
  Excuse(last_tick_, now);
  for (Attempt* const attempt : Attempts()) {
    if (attempt->connected()) attempt->ResetClocks(now);
  }
}

void Node::NoteLaunch(const Launch& launch, Seconds now) {
  const std::lock_guard lock(mutex_);
  launch_ = launch;
  std::vector<Attempt*> launched = Attempts();
  std::erase_if(launched, [](const Attempt* attempt) { return !attempt->began_here(); });
  std::ranges::sort(launched, {}, &Attempt::last_heard);
  for (Attempt* const attempt : launched) {
    if (attempt->row().ended() && attempt != launched.back()) continue;
    Transact(*attempt, now, [&] { attempt->NoteLaunch(launch, now); });
  }
}

void Node::Flush(Seconds now) {
  const std::lock_guard lock(mutex_);
  for (Attempt* const attempt : Attempts()) {
    Transact(*attempt, now, [&] { attempt->Advance(std::numeric_limits<Seconds>::infinity()); });
  }
}

void Node::Forget(Seconds now, const std::function<bool(const Attempt&)>& unwanted) {
  for (Attempt* const attempt : Attempts()) {
    // The attempt may still have been connected when a later attempt began.
    if (unwanted(*attempt) && store_->HasLaterAttempt(attempt->row())) {
      Transact(*attempt, now, [&] { attempt->Supersede(); });
    }
  }
  for (auto& [name, job] : jobs_) job.Forget(unwanted);
  std::erase_if(jobs_, [](const auto& entry) { return entry.second.attempts().empty(); });
}

void Node::WithAttempt(const Connection& connection, const std::function<void(Attempt&)>& tell) {
  const std::lock_guard lock(mutex_);
  tell(*connection.attempt);
}

void Node::Inspect(const std::function<void(const View&)>& inspect) const {
  const std::lock_guard lock(mutex_);
  inspect({jobs_, *store_});
}

}  // namespace gradwatch::daemon
