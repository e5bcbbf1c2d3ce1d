// The steps of a made-up job of three ranks, healthy but for what a test changes.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// One rank's record, to change before it is merged. Each tensor has 100 equal elements.
struct Draft : StepRecord {
  enum Tensor { kGrad, kOtherGrad, kOwnGrad, kActivation, kWeight };
  // These are read only where a test adds them.
  enum Sampled : uint32_t {
    kOtherWeight = kWeight + 1,
    kLogits,
    kLoad,
    kLeftover,
    kUpdate,
    kChange
  };

  uint32_t rank = 0;

  Summary& Of(Tensor tensor) { return observations.at(tensor).summary; }

  void Fill(Tensor tensor, double value) {
    Of(tensor) = {.count = 100, .mean = value, .abs_mean = value, .min = value, .max = value};
  }

  Observation& Add(Sampled tensor, double value) {
    const Summary summary{.count = 8, .mean = value, .abs_mean = value, .min = value, .max = value};
    return observations.emplace_back(Observation{.tensor = tensor, .summary = summary});
  }

  // A NaN that rank 1 made.
  void Overflow() {
    vote->bad_gradient = vote->voters;
    vote->grad_norm = INFINITY;
    if (rank == 1) origin = RankOrigin{Basis::kMade, Phase::kBackward, "block", 0, 1};
  }

  // What follows an update with a NaN in it.
  void Poison() {
    Overflow();
    vote->bad_loss = vote->voters;
    vote->loss = NAN;
    origin = RankOrigin{Basis::kParameter, Phase::kParameter, "w", 0, 1};
  }
};

struct Part {
  int steps;
  std::function<void(Draft&)> change = [](Draft&) {};
};

inline Part Loss(int steps, double loss) {
  return {steps, [=](Draft& draft) { draft.vote->loss = loss; }};
}

inline Part Norm(int steps, double norm) {
  return {steps, [=](Draft& draft) { draft.vote->grad_norm = norm; }};
}

inline Part Output(int steps, double rms) {
  return {steps, [=](Draft& draft) { draft.Fill(Draft::kActivation, rms); }};
}

class Story {
 public:
  static constexpr uint32_t kRanks = 3;

  explicit Story(const std::vector<Part>& parts, int64_t first_step = 0) {
    for (uint32_t number = 0; number < kRanks; ++number) {
      Rank& rank = roster_.Join(number);
      rank.host = "host";
      for (const TensorInfo& tensor : {TensorInfo{"w", Kind::kGrad, 0, kRanks, true},
                                       {"v", Kind::kGrad, 0, kRanks, true},
                                       {"w", Kind::kLocalGrad, number},
                                       {"block", Kind::kActivation, number},
                                       {"w", Kind::kParam, 0, kRanks, true},
                                       {"v", Kind::kParam, 0, kRanks, true},
                                       {"block", Kind::kAttentionLogit, number},
                                       {"block", Kind::kExpertLoad, number},
                                       {"w", Kind::kLeftoverGrad, 0, kRanks, true},
                                       {"w", Kind::kUpdate, 0, kRanks, true},
                                       {"w", Kind::kWeightChange, 0, kRanks, true}}) {
        roster_.AddTensor(rank, tensor);
      }
    }
    for (const Part& part : parts) {
      for (int i = 0; i < part.steps; ++i) Add(part, first_step);
    }
  }
  Story(const Story&) = delete;

  const std::vector<ClosedStep>& steps() const { return steps_; }

 private:
  void Add(const Part& part, int64_t first_step) {
    const uint64_t sequence = steps_.size();
    std::vector<RankStep> records;
    for (const auto& [number, rank] : roster_.ranks()) {
      Draft draft{{.sequence = sequence,
                   .step = first_step + static_cast<int64_t>(sequence),
                   .time = 3600.0 + static_cast<double>(sequence),
                   .vote = Vote{.voters = kRanks, .grad_norm = 0.24, .loss = 2},
                   .previous_applied = sequence == 0 ? Applied::kUnknown : Applied::kYes},
                  number};
      for (uint32_t tensor = 0; tensor <= Draft::kWeight; ++tensor) {
        draft.observations.push_back({tensor});
        draft.Fill(static_cast<Draft::Tensor>(tensor), 0.01);
      }
      draft.Of(Draft::kWeight).fingerprint = sequence;
      part.change(draft);
      records.push_back({&rank, draft});
    }
    steps_.push_back(MergeRanks(roster_, std::move(records)));
  }

  Roster roster_{kRanks};
  std::vector<ClosedStep> steps_;
};

}  // namespace gradwatch::daemon
