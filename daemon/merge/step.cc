#include "daemon/merge/step.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "base/mean.h"

namespace gradwatch::daemon {
namespace {

void MergeTensors(const Roster& roster, ClosedStep& step) {
  constexpr uint32_t kUnseen = std::numeric_limits<uint32_t>::max();
  std::vector<uint32_t> position(roster.tensors().size(), kUnseen);
  std::vector<uint8_t> counted(roster.pieces());
  step.tensors.reserve(step.ranks.front().record.observations.size());
  for (const auto& [rank, record] : step.ranks) {
    for (const Observation& observation : record.observations) {
      const Rank::Place place = rank->places[observation.tensor];
      if (std::exchange(counted[place.piece], 1) != 0) continue;
      uint32_t& at = position[place.tensor];
      if (at == kUnseen) {
        at = step.tensors.size();
        step.tensors.push_back(observation);
        step.tensors.back().tensor = place.tensor;
      } else {
        step.tensors[at].summary = Concatenate(step.tensors[at].summary, observation.summary);
      }
      if (rank->catalog[observation.tensor].scattered) {
        Summary& summary = step.tensors[at].summary;
        summary.abs_argmin = summary.abs_argmax = summary.first_nonfinite = kNoIndex;
      }
    }
  }
}

void MergeUpdates(const Roster& roster, ClosedStep& step) {
  std::map<uint32_t, UpdateSums> merged;
  std::vector<uint8_t> counted;
  for (const auto& [rank, record] : step.ranks) {
    for (const auto& [id, sums] : record.updates) {
      counted.resize(roster.pieces());
      const Rank::Place place = rank->places[id];
      if (std::exchange(counted[place.piece], 1) == 0) merged[place.tensor].Add(sums);
    }
  }
  // What the weights show replaces what Adam's state implies, which knows nothing of rounding.
  const bool is_due = !merged.empty() || step.sequence % InfoOf(Kind::kUpdate).every == 0;
  for (const Observation& seen : std::span(step.tensors).first(is_due ? step.tensors.size() : 0)) {
    const TensorInfo& tensor = roster.tensors()[seen.tensor];
    if (tensor.kind != Kind::kWeightChange) continue;
    const uint32_t id = roster.Find(Kind::kUpdate, tensor.name).value_or(seen.tensor);
    const int64_t count = seen.summary.count;
    UpdateSums& sums =
        merged.try_emplace(id, UpdateSums{count, NAN, 0, NAN, static_cast<double>(count)})
            .first->second;
    sums.change =
        seen.summary.nonfinite() > 0 ? NAN : sums.weight * std::pow(seen.summary.rms(), 2);
  }
  for (const auto& [tensor, sums] : merged) step.updates.push_back({tensor, sums});
}

void MergeSpikes(const Roster& roster, ClosedStep& step) {
  for (const auto& [rank, record] : step.ranks) {
    std::optional<Spike> own = Spike::Of(record, rank->number, rank->host);
    if (!own) continue;
    own->sequence = step.sequence;
    own->voters = std::max<uint32_t>(roster.world_size(), step.ranks.size());
    step.spike = step.spike ? Combine(*step.spike, *own) : own;
  }
}

void MergeScalars(ClosedStep& step) {
  std::map<std::pair<bool, std::string_view>, Mean> means;
  for (const RankStep& each : step.ranks) {
    for (const auto& [name, value, earlier] : each.record.scalars)
      means[{!earlier, name}].Add(value);
  }
  for (const auto& [key, mean] : means) {
    step.scalars.push_back({std::string(key.second), mean.value(), !key.first});
  }
}

// Adds up what the ranks' vote would have given. Copies that are missing are taken to be like the
// copies here.
void AddBallots(const Roster& roster, ClosedStep& step) {
  double squared_norm = 0;
  double loss = 0;
  size_t norms = 0;
  size_t losses = 0;
  for (const auto& [rank, record] : step.ranks) {
    const Vote vote = record.vote.value_or(Vote{});
    squared_norm += std::pow(vote.grad_norm.value_or(0), 2);
    norms += vote.grad_norm ? 1 : 0;
    loss += vote.loss.value_or(0);
    losses += vote.loss ? 1 : 0;
    step.bad_gradient |= vote.bad_gradient > 0;
    step.bad_loss |= vote.bad_loss > 0;
  }
  if (losses > 0) step.loss = loss / static_cast<double>(losses);
  const std::vector<TensorInfo>& catalog = step.ranks.front().rank->catalog;
  const auto gradient = std::ranges::find(catalog, Kind::kGrad, &TensorInfo::kind);
  const double copies = gradient == catalog.end() ? 0 : gradient->copies;
  if (step.bad_gradient) {
    step.grad_norm = INFINITY;
  } else if (norms == roster.ranks().size() && !roster.is_part()) {
    step.grad_norm = std::sqrt(squared_norm);
  } else if (norms > 0 && copies > static_cast<double>(norms)) {
    step.grad_norm = std::sqrt(squared_norm * copies / static_cast<double>(norms));
  } else {
    step.grad_norm.reset();
  }
}

}  // namespace

ClosedStep MergeRanks(const Roster& roster, std::vector<RankStep> ranks) {
  std::sort(ranks.begin(), ranks.end(),
            [](const RankStep& a, const RankStep& b) { return a.rank->number < b.rank->number; });
  // A rank that died in the step has no vote, and a rank that has run out of data has no step
  // number. Ranks that cannot vote together each have a tally of their own, and then a bad tally
  // stands.
  const auto knows = [](const RankStep& rank) {
    const std::optional<Vote>& vote = rank.record.vote;
    return std::tuple(vote.has_value(), vote && vote->nonfinite(), !rank.record.relative);
  };
  const StepRecord& lead = std::max_element(ranks.begin(), ranks.end(), [&](auto& a, auto& b) {
                             return knows(a) < knows(b);
                           })->record;

  ClosedStep step;
  step.sequence = lead.sequence;
  step.step = lead.step;
  step.time = lead.time;
  step.loss_scale = lead.loss_scale;
  step.learning_rate = lead.learning_rate;
  step.guarded = lead.guarded;
  step.relative = lead.relative;
  step.vote = lead.vote;
  step.objective = lead.objective;
  step.rates = lead.rates;
  step.apart = lead.apart;
  step.finished = lead.vote.has_value();
  step.abandoned = std::ranges::all_of(ranks, [](auto& rank) { return rank.record.abandoned; });
  if (lead.vote) {
    step.loss = lead.vote->loss;
    step.grad_norm = lead.vote->grad_norm;
    step.bad_gradient = lead.vote->bad_gradient > 0;
    step.bad_loss = lead.vote->bad_loss > 0;
  }
  for (const auto& [rank, record] : ranks) {
    step.origin = Combine(step.origin, Origin::Of(record, rank->number, rank->host));
    // If any rank applied the update, the weights have changed.
    if (step.previous_applied != Applied::kYes && record.previous_applied != Applied::kUnknown) {
      step.previous_applied = record.previous_applied;
    }
  }
  step.bad_parameter = step.origin.basis == Basis::kParameter;
  step.roster = &roster;
  step.ranks = std::move(ranks);
  if (step.apart) AddBallots(roster, step);
  MergeTensors(roster, step);
  MergeUpdates(roster, step);
  MergeSpikes(roster, step);
  MergeScalars(step);
  return step;
}

std::map<uint32_t, std::map<int, uint64_t>> MergeHistograms(const ClosedStep& step) {
  std::map<uint32_t, std::map<int, uint64_t>> merged;
  std::vector<uint8_t> counted(step.roster->pieces());
  for (const auto& [rank, record] : step.ranks) {
    for (const ExponentCounts& histogram : record.histograms) {
      const Rank::Place place = rank->places[histogram.tensor];
      if (std::exchange(counted[place.piece], 1) != 0) continue;
      int exponent = histogram.first_exponent;
      for (const uint64_t count : histogram.counts) {
        if (count > 0) merged[place.tensor][exponent] += count;
        ++exponent;
      }
    }
  }
  return merged;
}

}  // namespace gradwatch::daemon
