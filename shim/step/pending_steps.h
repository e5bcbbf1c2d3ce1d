#pragma once

#include <atomic>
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
  // `backend` must outlive this.
  PendingSteps(Backend& backend, bool stops_itself)
      : backend_(backend), said_{.stops_itself = stops_itself} {}

  void AddTensor(TensorInfo tensor);

  // Before the frame with this ticket is published.
  void AddPlan(uint64_t ticket, Plan plan);

  void CountEvaluation() { evaluations_.fetch_add(1, std::memory_order_relaxed); }

  // These go with every heartbeat from now on. Of the reasons, the first stands.
  void SetPaused(bool paused);
  void SetAbandoned(uint32_t passes, std::string origin);
  void NoteUnwatched(std::string_view reason);

  // Whether a step with non-finite values has come back since the last call.
  bool TakeBadStep() { return bad_step_.exchange(false, std::memory_order_relaxed); }

  // It is told of the votes that follow a checkpoint, and must outlive the sender thread.
  void TellVotesTo(Sealer& sealer) { sealer_ = &sealer; }

  // These two are for the sender thread.
  Sender::Progress Collect(Courier& courier);
  Applied ResolveLast(Outcome outcome) const {
    return recorder_.Resolve(outcome, recorder_.next_sequence());
  }

 private:
  void TakeMail();
  void CollectFrames(Courier& courier);

  Backend& backend_;
  std::atomic<uint64_t> evaluations_ = 0;
  std::atomic<bool> bad_step_ = false;
  std::atomic<Sealer*> sealer_ = nullptr;

  std::mutex mutex_;
  std::vector<TensorInfo> new_tensors_;
  std::map<uint64_t, Plan> new_plans_;
  Heartbeat said_;  // The part that the job sets.

  // The sender thread's own.
  std::vector<TensorInfo> catalog_;
  std::map<uint64_t, Plan> plans_;
  Frame frame_;
  Recorder recorder_;
};

}  // namespace gradwatch::shim
