#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "kernels/ballot.h"
#include "shim/step/collector.h"
#include "shim/step/incidents.h"
#include "shim/step/rotation.h"

namespace gradwatch::shim {

// One rank's part in a run, behind both the Python and the C++ interface: its steps, notes, pauses
// and checkpoints, and what the daemon has said of them.
//
// The training thread ends a step with Collector::Vote, the entries of Requests, its own sum of the
// ballot over the ranks, and Finish. The other calls may come from any thread. A rank that cannot
// observe is never opened, and then reports and hears nothing.
class Rank {
 public:
  using Item = Collector::Item;
  using Summarize =
      std::function<absl::StatusOr<std::vector<Summary>>(std::span<const Reading>, Stream)>;

  static constexpr size_t kMaxNotes = 256;  // In a step.
  static constexpr size_t kMaxNoteItems = 4096;
  static constexpr size_t kMaxScalarValues = 1 << 16;  // In a step.

  explicit Rank(StopOn stop_on) : stop_on_(stop_on), incidents_(stop_on) {}

  // `summarize` reads the GPU's memory, and waits for it. It is null on a CPU.
  void Open(std::unique_ptr<Backend> backend, Collector::Options options, Summarize summarize);

  // Null until Open.
  Collector* collector() { return collector_.get(); }

  // Reads the mail, and gives the entries of this step's ballot that the host must set to 1.
  std::vector<VoteEntry> Requests();

  // False once the daemon has been found not to answer.
  bool IsHeard();

  // Collector::Finish, with what has been noted for the step.
  absl::Status Finish(StepFacts facts, std::span<const Item> if_nonfinite, const double* tally,
                      Scale loss_scale, Stream stream);

  // The rates go with the first step, the one after a checkpoint, and the weights' change.
  bool WantsRates() const;

  void AddNote(Note note);
  void AddScalar(GivenScalar scalar);
  void SetResumedFrom(std::string path);

  // Pauses nest. Returns whether the job is now paused.
  bool Pause(bool begins);

  // Declares a checkpoint of the latest step, and waits for the device to read `items`. With no
  // items, the weights are not known. A checkpoint that is `held` is not complete before
  // ReleaseCheckpoint.
  void DeclareCheckpoint(const std::string& path, std::span<const Item> items,
                         std::vector<double> rates, bool held, Stream stream);
  // Withdraws a checkpoint that was declared since the latest step.
  void WithdrawCheckpoint(const std::string& path);

  // With `wait`, the daemon gets a second to judge all steps so far. A dead daemon costs no wait.
  void ReadMail(bool wait);

  // Posts a rerun of the latest step.
  void Post(Rerun rerun);

  // For the one rank that deletes checkpoints. SetAside moves a checkpoint that rotation spares.
  void SetAside(const std::string& path, const std::string& folder);
  void DeleteReleased();

  template <class Action>
  auto WithIncidents(Action action) {
    const std::lock_guard lock(mutex_);
    return action(incidents_);
  }

  template <class Action>
  auto WithRotation(Action action) {
    const std::lock_guard lock(rotation_mutex_);
    return action(rotation_);
  }

  // What the daemon adds to the steps' numbers, if the job gives none.
  int64_t StepOffset();

  void Close(Collector::Ending ending, std::span<const Item> items, double* scratch, Stream stream);

 private:
  Mailbox* mailbox() { return collector_ ? collector_->mailbox() : nullptr; }
  std::vector<Observation> ReadNow(std::span<const Item> items, Stream stream) const;

  const StopOn stop_on_;
  std::unique_ptr<Collector> collector_;
  Summarize summarize_;
  int threads_ = 1;
  bool has_peers_ = false;
  std::atomic<bool> closed_ = false;

  mutable std::mutex mutex_;
  Incidents incidents_;
  std::vector<Note> notes_;
  std::vector<GivenScalar> scalars_;
  std::string resumed_from_;
  int pauses_ = 0;
  bool has_stepped_ = false;
  bool saved_ = false;  // Since the last step.

  std::mutex rotation_mutex_;  // Apart, since rotation looks at file systems.
  Rotation rotation_;
};

}  // namespace gradwatch::shim
