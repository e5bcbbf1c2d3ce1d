#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "proto/records.h"

namespace gradwatch::shim {

// What the job and the daemon tell each other beside the steps. The job's threads and the sender
// thread meet here, under a lock that is never held for longer than a move.
class Mailbox {
 public:
  static constexpr size_t kMaxNews = 1000;

  // For the job. Past kMaxRemarks, the oldest gives way.
  void Post(Checkpoint checkpoint);
  void Post(Rerun rerun);

  // The latest word on each incident that has changed since the last call.
  std::vector<News> TakeNews();

  // Waits until the daemon has what was posted, and has said what it makes of the steps before
  // `sequence`. With no daemon it returns at once. Returns whether the daemon has.
  bool AwaitJudgement(uint64_t sequence, std::chrono::milliseconds patience);

  // For the sender thread. What it has put into a batch stays there until that is acknowledged.
  bool WantsBatch() const;
  void Fill(Batch& batch);
  void Deliver(Ack ack, bool of_filled_batch);
  void NoteUnreachable();

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Checkpoint> checkpoints_;
  std::vector<Rerun> reruns_;
  bool in_flight_ = false;
  std::vector<News> news_;
  std::optional<uint64_t> judged_;
  bool reachable_ = true;
  int waiters_ = 0;
};

}  // namespace gradwatch::shim
