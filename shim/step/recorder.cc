#include "shim/step/recorder.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "kernels/histogram.h"
#include "shim/step/batch_place.h"

namespace gradwatch::shim {
namespace {

ExponentCounts Trimmed(uint32_t tensor, const Histogram& histogram) {
  int first = 0;
  int end = kHistogramBins;
  while (end > 0 && histogram[end - 1] == 0) --end;
  while (first < end && histogram[first] == 0) ++first;
  return {tensor, kLowestExponent + first, {histogram.begin() + first, histogram.begin() + end}};
}

// The rows that begin an observation or a histogram, in the order in which they were written.
std::vector<size_t> FilledRows(const Frame& frame, const Plan& plan) {
  const size_t end =
      CallsForWeights(frame.header.tally) ? plan.rows.size() : plan.unconditional_rows;
  std::vector<std::pair<uint64_t, size_t>> turns;
  turns.reserve(end);
  uint64_t turn = 0;
  bool replays = false;
  for (size_t row = 0; row < end; row += plan.rows[row].histogram ? kHistogramRows : 1) {
    const Plan::Entry& entry = plan.rows[row];
    if (entry.has_sizes) continue;
    const uint64_t own = entry.histogram ? 0 : frame.rows[row].turn;
    if (entry.replayed) {
      if (entry.histogram ? HistogramIn(&frame.rows[row]) == Histogram{} : own == 0) continue;
      replays = true;
    }
    if (own != 0) turn = own;  // What the host measured follows the row before it.
    turns.emplace_back(row < plan.transient_rows ? turn : UINT64_MAX, row);
  }
  // Only the device knows when graphs ran. Without them, the host's order also holds across
  // streams.
  if (replays) std::sort(turns.begin(), turns.end());
  std::vector<size_t> rows(turns.size());
  std::transform(turns.begin(), turns.end(), rows.begin(), [](auto pair) { return pair.second; });
  return rows;
}

std::vector<uint32_t> StillAbsent(const Frame& frame, const Plan& plan) {
  if (plan.absent.empty()) return {};
  std::set<uint32_t> replayed;
  for (size_t row = 0; row < plan.transient_rows; ++row) {
    if (plan.rows[row].replayed && frame.rows[row].turn != 0)
      replayed.insert(plan.rows[row].tensor);
  }
  std::vector<uint32_t> absent = plan.absent;
  std::erase_if(absent, [&](uint32_t tensor) { return replayed.contains(tensor); });
  return absent;
}

std::vector<SampleSize> SizesAfter(const Frame& frame, size_t row, const Plan::Entry& entry) {
  std::vector<SampleSize> sizes(entry.samples);
  for (uint32_t i = 0; i < entry.samples; ++i) sizes[i] = SampleIn(&frame.rows[row + 1], i);
  return sizes;
}

// Of a weight that was updated twice in one step, the last update counts.
std::vector<Update> UpdatesIn(std::span<const TensorInfo> catalog, const Frame& frame,
                              const Plan& plan) {
  std::map<uint32_t, UpdateSums> last;
  for (size_t row = 0; row < plan.transient_rows; ++row) {
    const uint32_t tensor = plan.rows[row].tensor;
    if (catalog[tensor].kind == Kind::kUpdate) last[tensor] = UpdateIn(frame.rows[row]);
  }
  std::vector<Update> updates;
  updates.reserve(last.size());
  for (const auto& [tensor, sums] : last) updates.push_back({tensor, sums});
  return updates;
}

Observation ObservationAt(const Frame& frame, const Plan& plan, size_t row) {
  const Plan::Entry& entry = plan.rows[row];
  return {.tensor = entry.tensor,
          .dtype = entry.dtype,
          .scaled = entry.scaled,
          .summary = frame.rows[row].summary,
          .leading = plan.facts.names_rows ? entry.leading : 0,
          .after_code = entry.after_code};
}

}  // namespace

bool LooksPacked(const Observation& observation) {
  const Summary& summary = observation.summary;
  return observation.dtype == DType::kFloat16 ? summary.nan > 0 && summary.abs_max() > 0x1p14
                                              : summary.abs_max() > 1e20;
}

Vote ReadTally(const double* tally) {
  const auto ranks = [&](VoteEntry entry) { return static_cast<uint32_t>(tally[entry]); };
  Vote vote{.voters = ranks(kVoters),
            .bad_gradient = ranks(kBadGradient),
            .bad_loss = ranks(kBadLoss),
            .holds_origin = ranks(kHoldsOrigin),
            .unmeasured = ranks(kUnmeasured),
            .unchecked = ranks(kUnchecked),
            .unheard = ranks(kUnheard),
            .stops = ranks(kStop) > 0};
  // A rank that observes nothing cannot say that it is not the origin.
  if (vote.nonfinite() && vote.holds_origin == 1 && vote.unchecked == 0 &&
      tally[kOriginRanks] > 0) {
    vote.origin_rank = ranks(kOriginRanks) - 1;
  }
  if (vote.bad_gradient > 0) {
    vote.grad_norm = std::numeric_limits<double>::infinity();
  } else if (vote.unmeasured == 0) {
    vote.grad_norm = std::sqrt(tally[kSquaredNorm]);
  }
  if (vote.bad_loss > 0) {
    vote.loss = std::numeric_limits<double>::quiet_NaN();
  } else if (ranks(kWithLoss) > 0) {
    vote.loss = tally[kLossSum] / tally[kWithLoss];
  }
  if (vote.compared_copies()) {
    vote.data_parallel_mismatch = std::fmod(tally[kDataParallelCheck], 0x1p32) != 0;
    vote.other_copies_mismatch = std::fmod(tally[kOtherCopiesCheck], 0x1p32) != 0;
  }
  return vote;
}

StepRecord Recorder::Record(std::span<const TensorInfo> catalog, const Frame& frame,
                            const Plan& plan) {
  const FrameHeader& header = frame.header;
  const StepFacts& facts = plan.facts;
  const uint64_t replays = header.sequence - plan.first_sequence.value_or(header.sequence);
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  StepRecord record{.sequence = header.sequence,
                    .step = facts.step ? *facts.step + static_cast<int64_t>(replays)
                                       : static_cast<int64_t>(header.sequence),
                    .relative = !facts.step,
                    .time = std::chrono::duration<double>(now).count(),
                    .learning_rate = facts.learning_rate,
                    .guarded = facts.guarded,
                    .previous_applied = Resolve(facts.previous, header.sequence),
                    .absent = StillAbsent(frame, plan),
                    .lost_observations = plan.lost_observations,
                    .abandoned = plan.abandoned,
                    .obstacles = facts.obstacles,
                    .objective = facts.objective,
                    .notes = TextOf(facts.notes),
                    .random = facts.random,
                    .rates = facts.rates,
                    .state_read = facts.state_read,
                    .updated = facts.updated,
                    .after_save = plan.finished && header.tally[kSaved] > 0,
                    .resumed_from = facts.resumed_from,
                    .apart = facts.apart};
  if (facts.has_loss_scale) record.loss_scale = header.loss_scale;
  if (plan.finished) record.vote = ReadTally(header.tally);

  record.histograms = ReadRows(catalog, frame, plan);
  // A fused optimizer is called in a step that overflows, and then leaves its state as it was.
  if (facts.previous != Outcome::kAppliedUnlessOverflow ||
      record.previous_applied != Applied::kNo) {
    record.updates = UpdatesIn(catalog, frame, plan);
  }
  record.lost_observations += DropPacked(catalog);
  // After their update, weights do not show what they were when the step began.
  const bool weights_tell = !facts.updated || record.sequence == 0;
  record.origin = origin_finder_.Find(catalog, in_order_, record.vote, weights_tell, facts.notes);
  if (auto earlier = OriginInDropped(catalog, frame, plan, record)) record.origin = earlier;
  if (record.vote && !record.vote->nonfinite()) {
    record.outlier = outlier_finder_.Find(catalog, in_order_, sampled_, *record.vote, facts.notes);
  }
  asides_.WriteTo(record, catalog, facts, origin_finder_);
  // The loss is only to blame if the outputs that went into it were read.
  const auto is_output = [&](uint32_t tensor) { return catalog[tensor].kind == Kind::kActivation; };
  if (record.origin && record.origin->phase == Phase::kLoss &&
      std::ranges::any_of(record.absent, is_output) &&
      std::ranges::none_of(in_order_, is_output, &Observation::tensor)) {
    record.origin.reset();
  }
  const auto is_weight = [&](const Plan::Entry& row) {
    return catalog[row.tensor].kind == Kind::kParam;
  };
  const auto after_vote = std::span(plan.rows).subspan(plan.unconditional_rows);
  if (!plan.finished || (record.after_save && !SawNonFinite(header.tally) &&
                         std::ranges::any_of(after_vote, is_weight))) {
    SetWeightsAside(catalog, record);
  }
  record.observations = MergeRepeats(catalog);

  next_sequence_ = header.sequence + 1;
  overflowed_ = header.tally[kBadGradient] > 0;
  return record;
}

std::vector<ExponentCounts> Recorder::ReadRows(std::span<const TensorInfo> catalog,
                                               const Frame& frame, const Plan& plan) {
  const bool bad = SawNonFinite(frame.header.tally);
  in_order_.clear();
  sampled_.clear();
  std::map<uint32_t, Histogram> histograms;
  for (const size_t row : FilledRows(frame, plan)) {
    const Plan::Entry& entry = plan.rows[row];
    if (entry.discarded) continue;
    if (entry.histogram) {
      const Histogram seen = HistogramIn(&frame.rows[row]);
      Histogram& total = histograms[entry.tensor];
      if (Is(catalog[entry.tensor].kind, kLastStands)) total = {};
      std::transform(total.begin(), total.end(), seen.begin(), total.begin(), std::plus());
    } else if ((!entry.quiet || bad) && catalog[entry.tensor].kind != Kind::kUpdate) {
      const Observation seen = ObservationAt(frame, plan, row);
      if (asides_.Take(catalog[entry.tensor], entry.tag, seen)) continue;
      if (entry.samples > 0 && plan.facts.names_rows)
        sampled_.push_back({in_order_.size(), SizesAfter(frame, row, entry)});
      in_order_.push_back(seen);
    }
  }
  std::vector<ExponentCounts> counts;
  counts.reserve(histograms.size());
  for (const auto& [tensor, histogram] : histograms) counts.push_back(Trimmed(tensor, histogram));
  return counts;
}

// A pass whose gradients were cleared may have moved the weights first, as in sharpness-aware
// minimization. It is the origin if bad weights now lie outside the module in which it went bad.
std::optional<RankOrigin> Recorder::OriginInDropped(std::span<const TensorInfo> catalog,
                                                    const Frame& frame, const Plan& plan,
                                                    const StepRecord& record) {
  if (!record.origin || record.origin->basis != Basis::kParameter || overflowed_ ||
      !SawNonFinite(frame.header.tally)) {
    return std::nullopt;
  }
  std::vector<Observation> dropped;
  for (const size_t row : FilledRows(frame, plan)) {
    const Plan::Entry& entry = plan.rows[row];
    if (!entry.discarded || entry.histogram) continue;
    dropped.push_back(ObservationAt(frame, plan, row));
  }
  const std::optional<RankOrigin> origin =
      origin_finder_.Find(catalog, dropped, record.vote, false, plan.facts.notes);
  const auto is_bad_elsewhere = [&](const Observation& seen) {
    const TensorInfo& tensor = catalog[seen.tensor];
    return tensor.kind == Kind::kParam && seen.summary.nan > 0 &&
           !tensor.name.starts_with(origin->tensor + ".");
  };
  return origin && std::ranges::any_of(in_order_, is_bad_elsewhere) ? origin : std::nullopt;
}

size_t Recorder::DropPacked(std::span<const TensorInfo> catalog) {
  return std::erase_if(in_order_, [&](const Observation& observation) {
    const TensorInfo& tensor = catalog[observation.tensor];
    if (!tensor.frozen || !LooksPacked(observation)) return false;
    if (!std::exchange(told_of_packed_, true)) {
      Log(absl::StrCat(
          "the frozen param \"", tensor.name,
          "\" is not observed, because its bits look like quantized codes. "
          "Other such tensors are left out too; gradwatch_observations_lost counts them."));
    }
    return true;
  });
}

// Weights that were read only to be recognized later are no news of this step, unless they are bad.
void Recorder::SetWeightsAside(std::span<const TensorInfo> catalog, StepRecord& record) {
  const bool bad = record.origin && record.origin->basis == Basis::kParameter;
  const auto is_aside = [&](uint32_t tensor) {
    const Kind kind = catalog[tensor].kind;
    return kind == Kind::kParam ? !bad : kind == Kind::kOptimizerState && !record.vote;
  };
  std::ranges::copy_if(in_order_, std::back_inserter(record.weights), is_aside,
                       &Observation::tensor);
  std::erase_if(in_order_, [&](auto& each) { return is_aside(each.tensor); });
  std::erase_if(record.histograms, [&](auto& each) { return is_aside(each.tensor); });
}

Applied Recorder::Resolve(Outcome outcome, uint64_t sequence) const {
  if (outcome == Outcome::kAppliedUnlessOverflow && sequence == next_sequence_) {
    return overflowed_ ? Applied::kNo : Applied::kYes;
  }
  if (outcome == Outcome::kApplied) return Applied::kYes;
  return outcome == Outcome::kSkipped ? Applied::kNo : Applied::kUnknown;
}

// Micro-batches, and the calls of a shared module, follow one another as if in one batch.
std::vector<Observation> Recorder::MergeRepeats(std::span<const TensorInfo> catalog) {
  constexpr uint32_t kUnseen = std::numeric_limits<uint32_t>::max();
  std::vector<uint32_t> position(catalog.size(), kUnseen);
  std::vector<Observation> merged;
  merged.reserve(std::min(in_order_.size(), catalog.size()));
  for (const Observation& observation : in_order_) {
    uint32_t& at = position[observation.tensor];
    if (at == kUnseen) {
      at = merged.size();
      merged.push_back(observation);
    } else if (Is(catalog[observation.tensor].kind, kLastStands)) {
      merged[at] = observation;
    } else if (Is(catalog[observation.tensor].kind, kLeastStands)) {
      if (observation.summary.norm() < merged[at].summary.norm()) merged[at] = observation;
    } else {
      merged[at].summary = Concatenate(merged[at].summary, observation.summary);
    }
  }
  return merged;
}

}  // namespace gradwatch::shim
