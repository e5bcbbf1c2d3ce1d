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

  // For the job. Past kMaxCheckpoints or kMaxRemarks, the oldest gives way. A checkpoint's reading
  // refers to the first `tensors` of the catalog.
  void Post(Checkpoint checkpoint, size_t tensors = 0);
  void Post(Rerun rerun);

  // The latest word on each incident that has changed since the last call.
  std::vector<News> TakeNews();

  // Waits until the daemon has what was posted, and has said what it makes of the steps before
  // `sequence`. With no daemon it returns at once. Returns whether the daemon has done both.
  bool AwaitJudgement(uint64_t sequence, std::chrono::milliseconds patience);

  // The daemon's latest answers. AwaitJudgement asks what to keep.
  std::optional<Keep> TakeKeep();
  int64_t step_offset() const;

  // For the sender thread. What it has put into a batch stays there until that is acknowledged.
  bool WantsBatch() const;
  void Fill(Batch& batch, size_t tensors_sent);
  void Deliver(Ack ack, bool of_filled_batch);
  void NoteUnreachable();
  // Each checkpoint that has not been acknowledged, once.
  std::vector<Checkpoint> TakeUndelivered();
  bool reachable() const;

 private:
  struct Posted {
    Checkpoint checkpoint;
    size_t tensors = 0;
    bool in_flight = false;
    bool taken = false;  // By TakeUndelivered.
  };

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Posted> checkpoints_;
  std::vector<Rerun> reruns_;
  bool in_flight_ = false;
  std::vector<News> news_;
  std::optional<uint64_t> judged_;
  bool reachable_ = true;
  int waiters_ = 0;
  bool owes_keep_ = false;
  bool asked_ = false;  // In the batch that is in flight.
  std::optional<Keep> keep_;
  int64_t step_offset_ = 0;
};

}  // namespace gradwatch::shim
