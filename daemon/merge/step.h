#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "daemon/merge/origin.h"
#include "daemon/merge/roster.h"
#include "daemon/merge/spike.h"
#include "proto/records.h"

namespace gradwatch::daemon {

// A step's job-wide values: what the store keeps of every step, and all that a log file has.
struct StepRow {
  int64_t sequence = 0;  // Negative for the steps of the attempts that this one descends from.
  int64_t step = 0;
  double time = 0;
  std::optional<double> loss;
  std::optional<double> grad_norm;
  std::optional<double> loss_scale;
  std::optional<double> learning_rate;
  bool bad_gradient = false;
  bool bad_loss = false;
  bool bad_parameter = false;
  bool guarded = false;
  bool relative = false;
  bool partial = false;    // A rank of this node had not reported when the step closed.
  bool after_gap = false;  // The steps just before it never arrived.
  Applied previous_applied = Applied::kUnknown;

  bool overflow() const { return bad_gradient || bad_loss || bad_parameter; }
};

struct RankStep {
  const Rank* rank;
  StepRecord record;
};

// An update's `update_rms` or `surprise_rms`, which other optimizers do not have.
inline std::optional<double> OfAdam(double value) {
  return std::isnan(value) ? std::nullopt : std::optional(value);
}

// A step with the ranks' records merged. It points into the Roster.
struct ClosedStep : StepRow {
  bool finished = true;    // False if the ranks ended in the middle of it.
  bool abandoned = false;  // Not finished, because the loop dropped the batch.
  std::optional<Vote> vote;
  Origin origin;
  const Roster* roster = nullptr;
  std::vector<RankStep> ranks;  // By rank number.
  // With the Roster's ids, in order of first observation. Shards and the ranks' samples are
  // concatenated, and one copy stands for all.
  std::vector<Observation> tensors;
  // The updates of the step before, merged in the same way. Only Adam's have an `update` and a
  // `surprise`.
  std::vector<Update> updates;
  Objective objective = Objective::kUnknown;
  std::vector<double> rates;  // Each group's, in the steps that have them.
  bool apart = false;  // The ranks did not vote together, so their ballots were added up here.
  std::optional<Spike> spike;
  std::vector<Scalar> scalars;  // Each the mean over the ranks that gave it; the earlier first.

  // Whether the weights were read, even if only to recognize them after a resume.
  bool ReadWeights() const {
    return Has(Kind::kParam) ||
           std::ranges::any_of(ranks, [](auto& each) { return !each.record.weights.empty(); });
  }

  // Of the tensors of this kind, the one for which `measure` of its Summary is largest. Or null.
  template <class Measure>
  const Observation* Largest(Kind kind, Measure measure) const {
    const Observation* largest = nullptr;
    for (const Observation& seen : tensors) {
      if (roster->tensors()[seen.tensor].kind != kind) continue;
      if (largest == nullptr ||
          std::invoke(measure, seen.summary) > std::invoke(measure, largest->summary)) {
        largest = &seen;
      }
    }
    return largest;
  }

  bool Has(Kind kind) const {
    if (kind == Kind::kUpdate) return !updates.empty();
    return std::any_of(tensors.rbegin(), tensors.rend(), [&](const Observation& observation) {
      return roster->tensors()[observation.tensor].kind == kind;
    });
  }
};

// Where gradwatch cannot see attention or routing, the user probes a value whose name ends like the
// kind's: "blocks.3.attention_logits".
inline bool IsProbeOf(Kind kind, const TensorInfo& tensor) {
  std::string_view name = tensor.name;
  if (name.ends_with('s')) name.remove_suffix(1);
  return tensor.kind == Kind::kActivation && name.ends_with(NameOf(kind));
}

// Merges the records of one step, at least one.
ClosedStep MergeRanks(const Roster& roster, std::vector<RankStep> ranks);

// The counts of each exponent, for each of the Roster's tensors that has a histogram in this step.
std::map<uint32_t, std::map<int, uint64_t>> MergeHistograms(const ClosedStep& step);

}  // namespace gradwatch::daemon
