#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "daemon/live/counters.h"
#include "daemon/live/job.h"
#include "daemon/rules/config.h"
#include "daemon/store/store.h"

namespace gradwatch::daemon {

// All that the daemon knows, behind one lock. Stream threads, the ticker and HTTP threads all come
// through here; each holds the lock for one batch or one scrape.
class Node {
 public:
  static constexpr size_t kMaxAttempts = 256;  // In memory. Idle ones make room for new ones.
  static constexpr Seconds kForgetAfter = 15 * 60;
  // Of the attempts that rest, only the latest keep their series for each layer and rank.
  static constexpr size_t kMaxDetailed = 8;

  // One rank's open stream.
  struct Connection {
    Attempt* attempt = nullptr;
    uint32_t rank = 0;
    uint64_t stream = 0;
    size_t tensors = 0;  // How much of the catalog this stream has sent.
  };

  struct View {
    const std::map<std::string, Job>& jobs;  // By Job::KeyOf.
    const Store& store;
  };

  // Called, under the lock, with each incident that is new or has changed.
  using Listener = std::function<void(const Incident&, bool is_new)>;

  // Takes up the attempts that were running when the store was last written. New ones
  // look for their ancestors in `archive` too.
  Node(std::unique_ptr<Store> store, Config config, Listener listener, Seconds now,
       std::string archive = "");

  absl::StatusOr<Connection> Open(const Hello& hello, Seconds now);

  // On return the batch is in the store, unless the store cannot be written.
  absl::Status Deliver(Connection& connection, const Batch& batch, std::vector<StepRecord> steps,
                       Seconds now);

  void Close(const Connection& connection, Seconds now);

  // Whether a rank's stream has just ended, and it is too early to call the rank lost.
  bool AwaitsRanks() const;

  // Whether an attempt's first step waits for what the archive has of its line.
  bool AwaitsHeritage() const;

  // Lets time pass: deadlines fall, and idle attempts rest and are later forgotten.
  void Tick(Seconds now);

  // The daemon itself has been paused, so the ranks' silence means nothing.
  void ResetClocks(Seconds now);

  // Passes `launch` to the attempts that have begun under this daemon and have not ended, to the
  // last attempt to end, and to those that have yet to begin.
  void NoteLaunch(const Launch& launch, Seconds now);

  // Closes every waiting step, when no more records will come.
  void Flush(Seconds now);

  // `tell` runs under the lock.
  void WithAttempt(const Connection& connection, const std::function<void(Attempt&)>& tell);

  // While the store cannot be written, answers from memory, and returns true.
  bool AskInMemory(const Question& question, const StoreSource::Arguments& arguments,
                   const StoreSource::Visit& visit) const;

  void Inspect(const std::function<void(const View&)>& inspect) const;

  // These three need no lock.
  const std::string& store_path() const { return store_->path(); }
  Condition Look(const Checkpoint& checkpoint) const { return inspector_.Look(checkpoint); }
  Counters& counters() const { return counters_; }

 private:
  absl::StatusOr<Attempt*> FindOrAdd(const Hello& hello, Seconds now);
  void SupersedeAttemptsOf(const AttemptRow& next, Seconds now);
  void Excuse(Seconds from, Seconds to);
  void LetIdleAttemptsRest(Seconds now);
  void DropOldDetail();
  void Forget(Seconds now, const std::function<bool(const Attempt&)>& unwanted);
  std::vector<Attempt*> Attempts() const;
  void Transact(Attempt& attempt, Seconds now, const std::function<void()>& change);

  mutable std::mutex mutex_;
  const std::unique_ptr<Store> store_;
  mutable Inspector inspector_;
  Launch launch_;
  Heritage heritage_;
  const Attempt::Context context_{*store_, inspector_, launch_, heritage_};
  const Config config_;
  const Listener listener_;
  std::map<std::string, Job> jobs_;
  // Streams that a newer one has replaced still point at their attempt.
  std::map<const Attempt*, size_t> connections_;
  uint64_t streams_ = 0;
  Seconds last_tick_;
  mutable Counters counters_;
};

}  // namespace gradwatch::daemon
