#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "shim/step/audit.h"
#include "shim/step/origin.h"
#include "shim/step/plan.h"

namespace gradwatch::shim {

// A step's observations that do not travel as summaries: the job's scalars, the audit's, the
// batch's and those of evaluations. The Recorder owns it.
class Asides {
 public:
  // Returns whether the observation is one of them.
  bool Take(const TensorInfo& tensor, Tag tag, const Observation& observation);

  // Ends the step, whose `record` has its sequence and its vote.
  void WriteTo(StepRecord& record, std::span<const TensorInfo> catalog, const StepFacts& facts,
               const OriginFinder& origins);

 private:
  void WriteScalars(StepRecord& record, std::span<const TensorInfo> catalog);

  std::vector<GivenScalar> scalars_;
  std::vector<Observation> first_runs_, second_runs_, evaluations_;
  std::optional<BatchMark> batch_;
  Auditor auditor_;
  std::set<uint32_t> told_of_nan_;
  bool overflowed_ = false;  // The step before.
};

}  // namespace gradwatch::shim
