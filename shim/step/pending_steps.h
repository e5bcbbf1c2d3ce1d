#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "kernels/backend.h"
#include "shim/send/sealer.h"
#include "shim/send/sender.h"
#include "shim/step/plan.h"
#include "shim/step/recorder.h"

namespace gradwatch::shim {

// Steps that have ended on the host, until their frames come back from the device. The job's
// threads leave things here, under a lock that is never held for longer than a move. The sender
// thread joins each frame with its Plan.
class PendingSteps {
 public:
  struct Counted {
    int64_t step;
    bool relative;  // The job gave the step no number.
    Vote vote;
  };

  // Of the votes that nobody has taken, the oldest gives way past this.
  static constexpr size_t kMaxVotes = 1024;

  // `backend` must outlive this.
  PendingSteps(Backend& backend, bool stops_itself, bool keeps_votes)
      : backend_(backend), keeps_votes_(keeps_votes), said_{.stops_itself = stops_itself} {}

  void AddTensor(TensorInfo tensor);

  // Before the frame with this ticket is published.
  void AddPlan(uint64_t ticket, Plan plan);

  void CountEvaluation() { evaluations_.fetch_add(1, std::memory_order_relaxed); }

  // These go with every heartbeat from now on. Of the reasons, the first stands.
  void SetPaused(bool paused);
  void SetAbandoned(uint32_t passes, std::string origin);
  void NoteUnwatched(std::string_view reason);
  void NoteUnseen(std::string signal);

  // Whether a step with non-finite values has come back since the last call.
  bool TakeBadStep() { return bad_step_.exchange(false, std::memory_order_relaxed); }

  std::vector<Counted> TakeVotes();

  // Waits for the sender thread to take the frames that have arrived, and counts all so far. If it
  // does not within a second, the count is empty.
  StepCount AwaitFrames();

  // The sealer is told of the votes that follow a checkpoint, and must outlive the sender thread.
  void TellVotesTo(Sealer& sealer) { sealer_ = &sealer; }

  // These two are for the sender thread.
  Sender::Progress Collect(Courier& courier);
  Applied ResolveLast(Outcome outcome) const {
    return recorder_.Resolve(outcome, recorder_.next_sequence());
  }

 private:
  void TakeMail();
  void Count(const StepRecord& record);
  void CollectFrames(Courier& courier);

  Backend& backend_;
  const bool keeps_votes_;
  std::atomic<uint64_t> evaluations_ = 0;
  std::atomic<bool> bad_step_ = false;
  std::atomic<Sealer*> sealer_ = nullptr;

  std::mutex mutex_;
  std::vector<TensorInfo> new_tensors_;
  std::map<uint64_t, Plan> new_plans_;
  Heartbeat said_;  // The part that the job sets.
  std::deque<Counted> votes_;
  StepCount collected_;
  uint64_t drains_ = 0;  // How often the sender thread has found no more frames.
  std::condition_variable drained_;

  // The sender thread's own.
  std::vector<TensorInfo> catalog_;
  std::map<uint64_t, Plan> plans_;
  Frame frame_;
  Recorder recorder_;
};

}  // namespace gradwatch::shim
