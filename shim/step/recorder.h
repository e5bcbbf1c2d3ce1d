#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "proto/records.h"
#include "shim/step/asides.h"
#include "shim/step/origin.h"
#include "shim/step/outlier.h"
#include "shim/step/plan.h"

namespace gradwatch::shim {

// What a tally of kVoteSize entries says.
Vote ReadTally(const double* tally);

// FSDP needs 4-bit weights stored under a floating-point type. Read as that, they fill its range.
bool LooksPacked(const Observation& observation);

// Joins the device's and the host's halves of each step into a record. The sender thread owns it.
class Recorder {
 public:
  StepRecord Record(std::span<const TensorInfo> catalog, const Frame& frame, const Plan& plan);

  // What `outcome` means for the step before `sequence`.
  Applied Resolve(Outcome outcome, uint64_t sequence) const;

  uint64_t next_sequence() const { return next_sequence_; }

 private:
  // Fills `in_order_`, `sampled_` and `asides_`, and returns the histograms.
  std::vector<ExponentCounts> ReadRows(std::span<const TensorInfo> catalog, const Frame& frame,
                                       const Plan& plan);
  size_t DropPacked(std::span<const TensorInfo> catalog);
  std::optional<RankOrigin> OriginInDropped(std::span<const TensorInfo> catalog, const Frame& frame,
                                            const Plan& plan, const StepRecord& record);
  void SetWeightsAside(std::span<const TensorInfo> catalog, StepRecord& record);
  std::vector<Observation> MergeRepeats(std::span<const TensorInfo> catalog);

  OriginFinder origin_finder_;
  std::vector<Observation> in_order_;
  OutlierFinder outlier_finder_;
  std::vector<SampledRow> sampled_;
  Asides asides_;
  uint64_t next_sequence_ = 0;
  bool overflowed_ = false;
  bool told_of_packed_ = false;
};

}  // namespace gradwatch::shim
