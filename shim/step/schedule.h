#pragma once

#include <array>
#include <cstdint>
#include <iterator>

#include "proto/kinds.h"

namespace gradwatch::shim {

// What is read in which step, for both the Python and the C++ interface. Ranks that vote together
// need the same intervals, or their copies would seem to differ.
class Schedule {
 public:
  enum class Read : uint8_t { kNo, kYes, kIfStepIsBad };

  // The defaults of kKinds, and no histograms.
  Schedule() {
    for (const KindInfo& info : kKinds) SetEvery(info.kind, info.every);
  }

  // 0 is never.
  void SetEvery(Kind kind, uint64_t steps) { every_[static_cast<size_t>(kind)] = steps; }
  void SetHistogramsEvery(uint64_t steps) { histograms_every_ = steps; }

  // For a rank that sends nothing: leaves what its ballot needs.
  void KeepToTheVote() {
    histograms_every_ = 0;
    for (const KindInfo& info : kKinds) {
      if (!Is(info.kind, kCompared)) SetEvery(info.kind, 0);
    }
  }

  // Whether this step's record carries the kind. `of_model` is for what enters the model as a
  // whole, which goes with the activations: without it, bad data would be blamed on the first
  // module, and a pipeline stage's first block would be cleared of a bad gradient.
  bool Sends(Kind kind, bool of_model = false) const {
    const Pass pass = PassOf(kind);
    if (of_model && Sends(pass == Pass::kForward ? Kind::kActivation : Kind::kActivationGrad)) {
      return true;
    }
    if (pass != Pass::kAfterVote) return Due(Every(kind), step_);
    return step_ > 0 && Due(Every(kind), Is(kind, kSentOnTime) ? step_ : step_ - 1);
  }

  // For the kinds that are read at the vote, which is never sampled.
  Read AtVote(Kind kind) const {
    if (InfoOf(kind).in_vote != Role::kNone || Sends(kind)) return Read::kYes;
    if (Every(kind) == 0) return Read::kNo;
    if (Is(kind, kAfterBadStep) && after_bad_step_) return Read::kYes;
    return Is(kind, kInBadStep) ? Read::kIfStepIsBad : Read::kNo;
  }

  bool Reads(Kind kind) const { return Every(kind) > 0; }

  bool histograms() const { return Due(histograms_every_, step_); }

  void NoteBadStep() { after_bad_step_ = true; }

  void EndStep() {
    ++step_;
    after_bad_step_ = false;
  }

  uint64_t step() const { return step_; }

 private:
  static bool Due(uint64_t every, uint64_t step) { return every > 0 && step % every == 0; }
  uint64_t Every(Kind kind) const { return every_[static_cast<size_t>(kind)]; }

  std::array<uint64_t, std::size(kKinds)> every_{};
  uint64_t histograms_every_ = 0;
  uint64_t step_ = 0;
  bool after_bad_step_ = false;
};

}  // namespace gradwatch::shim
