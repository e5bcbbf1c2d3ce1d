#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "proto/records.h"
#include "shim/step/plan.h"
#include "shim/step/schedule.h"

namespace gradwatch::shim {

// The id of a tensor for which the catalog had no room. It is never read.
inline constexpr uint32_t kShed = UINT32_MAX;

// Observations of transient tensors in one step. More are left out, and counted.
inline constexpr size_t kMaxTransientRows = kMaxRows / 2;

// This many gradients always have room, in the catalog and in a step, beside the loss.
inline constexpr size_t kMaxGradients = kMaxRows - kMaxTransientRows - 1;

// Gives each observation of a step its row, and keeps the Plan that says what the rows are. The
// Collector owns it, and calls it under its lock.
//
// After each of AddTransient, AddVoted and AddConditional, tasks() is what the device must run.
// Items in host memory are not among them: those have been measured, and their rows written.
class Planner {
 public:
  struct Item {
    uint32_t tensor;
    Reading reading;
    bool quiet = false;       // Read for the vote, but sent only if the step is bad.
    bool offloaded = false;   // In host memory, though the back end is a GPU's.
    uint32_t leading = 0;     // The size of the tensor's first dimension, or 0.
    bool after_code = false;  // As in Observation.
    Tag tag = Tag::kNone;
    Samples samples = {};  // To measure too, if it is observed alone.
  };

  struct UpdateItem {
    uint32_t tensor;
    UpdateReading reading;
    bool offloaded = false;
  };

  // `backend` and `schedule` must outlive the Planner. `threads` read what is offloaded.
  Planner(Backend& backend, const Schedule& schedule, uint32_t rank, int threads);

  // Past a limit it returns kShed, for gradients last.
  absl::StatusOr<uint32_t> Register(const TensorInfo& tensor);
  Kind KindOf(uint32_t tensor) const { return tensors_[tensor].kind; }
  bool IsScalar(uint32_t tensor) const {
    return tensor < tensors_.size() && KindOf(tensor) == Kind::kScalar;
  }
  bool IsFrozen(uint32_t tensor) const { return tensors_[tensor].frozen; }
  size_t catalog_size() const { return tensors_.size(); }

  // Leaves out the items that are not due.
  absl::Status AddTransient(std::span<const Item> items, bool capturing, Stream stream);

  // Also takes in what graphs have observed since the last step.
  absl::Status AddVoted(std::span<const Item> items, bool capturing, Stream stream);

  absl::Status AddConditional(std::span<const Item> items, Stream stream);

  // Enqueues the measurements itself. Updates leave half of the transient rows to the passes that
  // follow.
  absl::Status AddUpdates(std::span<const UpdateItem> items, Stream stream);

  // Counts exponents for the items just added, if that is due, as far as there is room.
  absl::Status AddHistograms(Stream stream);

  // Leaves the rows of one pass, among those from `first` to before `end`, out of the record.
  void Discard(Pass pass, size_t first, size_t end);

  void Expect(std::span<const uint32_t> tensors);
  void CountLost(uint32_t observations) { plan_.lost_observations += observations; }

  // After the vote. Waits for the device.
  absl::StatusOr<std::vector<std::pair<uint32_t, Summary>>> ReadGradients(Stream stream);

  // Ends the step.
  Plan Take();

  std::span<const Task> tasks() const { return tasks_; }
  // The samples of the one task, if it is to be measured by sample.
  const Samples& samples() const { return samples_; }
  // Whether the item is no part of a training pass.
  bool IsAside(uint32_t tensor, Tag tag) const {
    return tag == Tag::kEvaluation ||
           (tensor < tensors_.size() && PassOf(KindOf(tensor)) == Pass::kAside);
  }
  Kind last_kind() const { return KindOf(destination_.entries->back().tensor); }
  // What a limit has kept from being observed, or null.
  const char* shed() const { return shed_; }
  bool voted() const { return lost_before_vote_.has_value(); }
  size_t rows() const { return plan_.rows.size(); }
  size_t rows_of_passes() const { return voted() ? plan_.transient_rows : rows(); }
  uint32_t observations(bool capturing) const {
    return capturing ? replayed_.size() : rows_of_passes() - rows_aside_;
  }

 private:
  struct Registered {
    Kind kind;
    bool of_model;
    Role role;
    bool frozen;
    uint64_t last_step = UINT64_MAX;  // The last step that observed it, or found it absent.
  };

  // Where rows are being added: to this step, or to those that graphs write.
  struct Destination {
    std::vector<Plan::Entry>* entries;
    uint32_t* lost;
    size_t limit;
    bool replayed;

    uint32_t next_row() const { return entries->size() + (replayed ? kFirstReplayRow : 0); }
  };

  Destination StepRows(size_t limit) {
    return {&plan_.rows, &plan_.lost_observations, limit, false};
  }
  void TakeBackVote();
  void AddSamples(const Samples& samples);
  absl::Status Add(std::span<const Item> items, bool capturing, Stream stream);
  absl::Status MeasureOnHost(Stream stream);
  absl::Status CopyFromHost(size_t count, uint32_t first, Stream stream);

  Backend& backend_;
  const Schedule& schedule_;
  const std::unique_ptr<Backend> host_;
  const uint32_t rank_;
  std::vector<Registered> tensors_;
  size_t gradients_ = 0;
  size_t read_if_bad_ = 0;
  const char* shed_ = nullptr;
  bool out_of_rows_ = false;  // In this step.

  std::vector<Plan::Entry> replayed_;  // By replay row. A graph may run at any time, so they stay.
  uint32_t lost_in_graphs_ = 0;

  Plan plan_;
  std::optional<uint32_t> lost_before_vote_;  // Set from AddVoted until the step ends or goes on.
  std::vector<uint32_t> expected_;
  size_t rows_aside_ = 0;  // Ranks differ in these, so they do not show which is behind.

  Destination destination_{};
  std::vector<Task> tasks_;
  Samples samples_;
  std::vector<Task> host_tasks_;  // A run of offloaded items, whose rows follow one another.
  std::vector<Item> histogram_items_;
};

}  // namespace gradwatch::shim
