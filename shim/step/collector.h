#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "proto/address.h"
#include "proto/records.h"
#include "shim/send/mailbox.h"
#include "shim/step/pending_steps.h"
#include "shim/step/plan.h"
#include "shim/step/planner.h"
#include "shim/step/schedule.h"

namespace gradwatch::shim {

// Collects one rank's steps. A step is any number of Observe calls, from any thread, and then, from
// the training thread, Vote, the caller's all-reduce of the ballot, and Finish. An Observe or a
// Vote in place of that Finish takes back what the Vote has read. No step waits for the device or
// for the daemon.
//
// In a forked child it is inert: every call returns at once, and nothing is sent.
class Collector {
 public:
  using Item = Planner::Item;
  using UpdateItem = Planner::UpdateItem;

  struct Options {
    std::optional<Address> address;  // With none, it only votes.
    Hello hello;
    Schedule schedule;
    int threads = 1;  // The threads that read what is offloaded.
    bool stops_itself = false;
    bool keeps_votes = false;  // For TakeVotes.
  };

  struct Ending {
    Outcome last = Outcome::kUnknown;
    std::string error;  // Why collection is being given up.
    std::string crash;  // The exception that ends the rank.
    bool secondary = false;
    bool interrupted = false;
    bool drops_batch = false;  // The loop chose to leave the unfinished step, if there is one.
    bool cleared_gradients = false;  // That step's gradients were cleared with no update.
    std::vector<double> rates;
    std::optional<bool> first_to_crash;
    std::vector<GivenScalar> scalars = {};
  };

  Collector(std::unique_ptr<Backend> backend, Options options);
  ~Collector();

  // Adds a tensor to the catalog, and returns its id, or kShed.
  absl::StatusOr<uint32_t> Register(TensorInfo tensor);

  // What the Schedule says of this step. Observe leaves out what is not due in any case.
  bool Sends(Kind kind, bool of_model = false) const;
  Schedule::Read AtVote(Kind kind);

  // Reads tensors that may change or go as soon as `stream` moves on. During a capture, they are
  // read at every replay, and reported with the step in which that happens. Tensors that are no
  // part of a training pass come in calls of their own, and are left out between Vote and Finish.
  absl::Status Observe(std::span<const Item> items, Stream stream);

  // Reads what an optimizer has just done, if that is due and no graph is being captured.
  absl::Status ObserveUpdates(std::span<const UpdateItem> items, Stream stream);

  // Notes tensors that were due in this step, and could not be read.
  void CountLost(uint32_t observations);

  // Notes that a tensor should have been observed in this step. If it was not, it counts as absent.
  void Expect(std::span<const uint32_t> tensors);

  // Tells the daemon that the process is busy with something other than training.
  void CountEvaluation();

  // While the job is paused, a lack of progress raises no stall.
  void SetPaused(bool paused);

  // Tells the daemon of passes in a row that the loop has abandoned, or that there are none.
  void SetAbandoned(uint32_t passes, const std::string& origin);

  // Tells the daemon that a part of the job is no longer observed. The first reason stands.
  void NoteUnwatched(const std::string& reason);

  // Tells the daemon of a signal that cannot be read in this job, as "what: why".
  void NoteUnseen(const std::string& signal);

  // The steps that have ended. Once a whole step is in a CUDA graph, only the device knows. The
  // caller must then have waited for the device, and this waits for the sender thread.
  StepCount Latest();

  // The votes that have come back from the device since the last call.
  std::vector<PendingSteps::Counted> TakeVotes();

  // Declares a checkpoint of the latest step, or at sequence -1 of the weights that the attempt
  // began with. Returns false once closed. `reading` has the weights and the optimizer's state, if
  // they could be read, and the rates. A checkpoint that is `held` is not complete before
  // ReleaseCheckpoint.
  bool DeclareCheckpoint(const std::string& path, StepRecord reading, bool held);
  void ReleaseCheckpoint(const std::string& path);

  // Null in a forked child.
  Mailbox* mailbox();

  // How many rows the step's passes have so far, and Planner::Discard for a range of them.
  size_t Rows() const;
  void Discard(Pass pass, size_t first, size_t end);

  // Reads `items`, as AtVote has chosen them, and writes this rank's kVoteSize doubles to `ballot`,
  // on the device.
  absl::Status Vote(std::span<const Item> items, double* ballot, Stream stream);

  // Whether this step has had a Vote, and nothing has taken it back.
  bool HasVoted() const;

  // Between Vote and Finish: the summary of each gradient, by id. This call waits for the device.
  absl::StatusOr<std::vector<std::pair<uint32_t, Summary>>> ReadGradients(Stream stream);

  // Ends the step, given the sum of all ballots. `if_nonfinite` is read only on a bad step, and
  // after a checkpoint.
  absl::Status Finish(const StepFacts& facts, std::span<const Item> if_nonfinite,
                      const double* tally, Scale loss_scale, Stream stream);

  // Sends the goodbye, after the unfinished step if it has rows or there are `items` to read for
  // it. Waits up to a second for the Sealer, and up to two for the daemon. `scratch` is room for a
  // ballot on the device.
  void Close(Ending ending, std::span<const Item> items, double* scratch, Stream stream);

 private:
  struct State;

  bool inert() const;
  absl::Status Publish(Plan plan, const double* tally, Scale loss_scale, Stream stream);

  const uint64_t forks_;
  // Never freed in a forked child, where its thread is gone and its locks may be held.
  std::unique_ptr<State> state_;
};

}  // namespace gradwatch::shim
