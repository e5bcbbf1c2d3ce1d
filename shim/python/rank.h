#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "shim/python/calls.h"
#include "shim/python/tensor_reader.h"
#include "shim/step/rank.h"

namespace gradwatch::python {

// The Rank, taking tensors. It needs the GIL, and gives it up for long work. Hooks call it from any
// thread. A failure of the device goes to the host's `fail`, which switches the rank off, so no
// call that reads a tensor raises.
class TensorRank : public shim::Rank {
 public:
  // The fields of the package's Placement, in their order.
  using Placement = std::tuple<uint32_t, uint32_t, bool, bool, bool, bool>;

  using Rank::Rank;

  // `host` has `plain`, `why_unreadable`, `stream`, `exchange`, `warn` and `fail`.
  void Open(shim::Collector::Options options, int device, DType narrow, nb::handle host);

  // Registers the tensor if it is new. Past the catalog's limit the id is kShed.
  uint32_t IdOf(Kind kind, const std::string& name, std::optional<Placement> placement = {},
                bool frozen = false, bool dense = false);

  // These read transient tensors now. ObserveMany returns whether it could read them all.
  void Observe(uint32_t id, nb::handle tensor, nb::handle scale, shim::Tag tag = shim::Tag::kNone,
               bool after_code = true);
  bool ObserveMany(const std::vector<uint32_t>& ids, const nb::list& tensors, nb::handle scale,
                   std::optional<uintptr_t> stream);

  // Counts a value of a pass that is not training, and reads it while the allowance lasts.
  void ObserveEvaluation(uint32_t id, nb::handle tensor);

  // Between Cast and Finish the tensor is held, and must not change.
  void ObserveScalar(uint32_t id, nb::handle tensor, bool earlier);

  // Each update is an id, the UpdateReading's four arrays, both betas, epsilon, the rate and the
  // steps. Returns the positions of those whose arrays are not dense, or do not match.
  std::vector<size_t> ObserveUpdates(const nb::list& updates);

  // Adds tensors to those that the next Cast, Finish or Close reads. `scales` is one for all, or a
  // list. Returns the positions of the tensors that are None or cannot be read.
  std::vector<size_t> Stage(const std::vector<uint32_t>& ids, const nb::list& tensors,
                            nb::handle scales, const std::vector<bool>& quiet);

  // Counts an observation as lost, and says why if the reason is new.
  void Skip(uint32_t id, const std::string& reason);

  // How many more rows the step can take.
  int64_t Room();

  void Cast(uintptr_t ballot);
  nb::dict ReadGradients();
  void Finish(shim::StepFacts facts, uintptr_t tally, nb::handle scale);
  void DeclareCheckpoint(const std::string& path, const std::vector<uint32_t>& ids,
                         const nb::list& tensors, std::vector<double> rates, bool held);
  void Close(shim::Collector::Ending ending, uintptr_t scratch);

  // The calling thread's current stream.
  uintptr_t CurrentStream() const { return device_ < 0 ? 0 : nb::cast<uintptr_t>(stream_()); }
  const TensorReader& reader() const { return *reader_; }

  bool on = false;         // While it is false, nothing is read.
  bool names_rows = true;  // If not, no sample is named.
  bool votes_apart = false;
  bool audited = false;  // This step.
  // The ids of the output, and of its gradient, that are also measured by sample.
  std::array<uint32_t, 2> by_sample = {shim::kShed, shim::kShed};
  uint32_t token_rows = 0;  // The first dimension of the model's input, if that is token ids.

 private:
  // Generation makes thousands of small passes in a step, and reading them all would slow it. So
  // each step earns some readings, up to a limit.
  static constexpr int kEvaluationsEarned = 256;
  static constexpr int kMostEvaluations = 16384;

  template <class Action>
  void IfOn(Action action) {
    if (on) Guarded(fail_, action);
  }

  template <class Action>
  void WithStaged(Action action);

  std::vector<size_t> Collect(const std::vector<uint32_t>& ids, const nb::list& tensors,
                              nb::handle scales, std::vector<Item>& items,
                              std::vector<nb::object>& held);
  std::optional<shim::Collector::UpdateItem> UpdateOf(nb::handle update) const;
  Item ItemOf(uint32_t id, const TensorReader::Found& found, Scale scale) const;
  Samples SamplesOf(const TensorReader::Found& found) const;
  void ObserveItems(std::span<const Item> items, uintptr_t stream);
  void NoteUnreadable(uint32_t id, nb::handle tensor);

  std::unique_ptr<TensorReader> reader_;
  DType narrow_{};
  int device_ = -1;
  uint32_t number_ = 0;
  nb::object stream_, why_unreadable_, warn_, fail_;
  std::map<std::tuple<Kind, std::string, std::optional<Placement>, bool>, uint32_t> ids_;
  std::set<std::string> reasons_;
  std::vector<Item> staged_;
  std::vector<nb::object> held_;
  std::vector<std::pair<uint32_t, nb::object>> late_scalars_;
  int evaluations_left_ = kMostEvaluations;
  bool has_skipped_evaluations_ = false;
};

}  // namespace gradwatch::python
