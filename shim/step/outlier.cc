#include "shim/step/outlier.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "shim/step/batch_place.h"

namespace gradwatch::shim {
namespace {

constexpr int kStepsToKnow = 8;
constexpr size_t kFewestRows = 4;
// In benchmarks/spikes.py, a healthy batch's largest row is about twice its median one.
constexpr double kStandsOut = 4;
constexpr size_t kMostNoteNames = 64;
constexpr size_t kRememberedValues = 512;
constexpr size_t kValuesOfList = 16;

// One row of a micro-batch.
struct Weighed {
  double weight;  // What it adds to the weights' gradients, roughly.
  double score;   // The same, as if all rows were equally long.
  const SampledRow* gradient;
  uint32_t sample;
};

double Bounded(double x) { return x <= FLT_MAX ? x : FLT_MAX; }

// A weight's gradient is the product of what came forward and of what goes back. Empty unless each
// forward pass is followed by its backward pass, since only then can the two be paired.
std::vector<Weighed> Weigh(std::span<const TensorInfo> catalog, std::span<const Observation> rows,
                           std::span<const SampledRow> sampled) {
  std::vector<Weighed> all;
  for (size_t i = 0; i < sampled.size(); i += 2) {
    const auto is = [&](size_t at, Kind kind) {
      return at < sampled.size() && catalog[rows[sampled[at].row].tensor].kind == kind;
    };
    if (!is(i, Kind::kActivation) || !is(i + 1, Kind::kActivationGrad)) return {};
    const SampledRow& gradient = sampled[i + 1];
    if (sampled[i].sizes.size() != gradient.sizes.size()) return {};
    for (uint32_t sample = 0; sample < gradient.sizes.size(); ++sample) {
      const SampleSize& value = sampled[i].sizes[sample];
      const SampleSize& back = gradient.sizes[sample];
      if (back.nonzero == 0 || value.nonzero == 0) continue;
      const double weight = Bounded(std::hypot(back.apart, back.together)) * Bounded(value.apart) /
                            std::sqrt(value.nonzero);
      all.push_back({weight, weight / std::sqrt(back.nonzero), &gradient, sample});
    }
  }
  return all;
}

double QuantileOf(std::vector<Weighed> rows, double Weighed::*field, double share) {
  const auto at = rows.begin() + std::lround(share * static_cast<double>(rows.size() - 1));
  std::ranges::nth_element(rows, at, {}, field);
  return (*at).*field;
}

}  // namespace

double OutlierFinder::Usual::Add(double size) {
  if (size <= 0) return 0;
  const double ratio = steps >= kStepsToKnow ? size / value : 0;
  steps = std::min(steps + 1, 2 * kStepsToKnow);
  const double counted = ratio > 0 ? std::min(size, 3 * value) : size;
  value += (counted - value) / steps;
  peak = std::max(std::min(size, 10 * value), 0.99 * peak);
  return ratio;
}

std::optional<Outlier> OutlierFinder::Find(std::span<const TensorInfo> catalog,
                                           std::span<const Observation> rows,
                                           std::span<const SampledRow> sampled, const Vote& vote,
                                           std::span<const Note> notes) {
  Outlier outlier;
  sizes_.resize(catalog.size());
  const std::optional<Spot> backward = FollowGradient(catalog, rows, outlier);
  const std::optional<Spot> forward = FollowValues(catalog, rows, outlier);
  const std::optional<Spot> jump = forward ? forward : backward;
  const std::optional<Spot> row = CompareRows(catalog, rows, sampled, outlier);
  const double norm = norm_.Add(vote.grad_norm.value_or(0));
  const double loss = loss_.Add(std::fabs(vote.loss.value_or(0)));
  std::vector<Note> chosen;
  if (const std::optional<Spot> spot = row ? row : jump) {
    outlier.batch = PlaceInBatch(catalog, rows, spot->row,
                                 {.number = spot->sample, .of = spot->samples}, notes, &chosen);
    if (row && row->sample && !outlier.batch.sample) outlier.row = 0;  // Those were no rows.
    outlier.in_batch = row && outlier.row > 0;
  } else if (!notes.empty() && (norm == 0 || norm > 1.5 || std::fabs(loss - 1) > 0.1)) {
    std::ranges::copy_if(notes, std::back_inserter(chosen), [&](const Note& note) {
      return note.length.value_or(1) == 1 && std::ranges::count(notes, note.name, &Note::name) == 1;
    });
    outlier.batch.notes = TextOf(chosen);
  }
  outlier.rare_notes = RareAmong(chosen);
  Remember(notes);
  return outlier == Outlier{} ? std::nullopt : std::optional(outlier);
}

// A jump in the forward pass replaces a jump in the backward pass, which follows from it. The first
// value of a pass is the data's doing.
std::optional<OutlierFinder::Spot> OutlierFinder::FollowValues(std::span<const TensorInfo> catalog,
                                                               std::span<const Observation> rows,
                                                               Outlier& outlier) {
  std::optional<Spot> found;
  double upstream = 0;  // The largest ratio so far in this forward pass.
  for (size_t row = 0; row < rows.size(); ++row) {
    const TensorInfo& tensor = catalog[rows[row].tensor];
    if (tensor.kind == Kind::kActivationGrad) upstream = 0;
    if (tensor.kind != Kind::kActivation && tensor.kind != Kind::kInput) continue;
    Usual& usual = sizes_[rows[row].tensor];
    const double size = rows[row].summary.rms();
    const bool is_new_peak = size > 2 * usual.peak;
    const double ratio = usual.Add(size);
    if (!found && is_new_peak && upstream > 0 && ratio > Outlier::kLeastJump * upstream &&
        tensor.kind == Kind::kActivation) {
      found = Spot{row};
      outlier.jump = ratio / upstream;
      outlier.tensor = ModuleOf(tensor.name);
      outlier.forward = true;
    }
    upstream = std::max({upstream, ratio, 1.0});
  }
  return found;
}

// The gradient of a module's output was made by the module that last began its backward pass.
std::optional<OutlierFinder::Spot> OutlierFinder::FollowGradient(
    std::span<const TensorInfo> catalog, std::span<const Observation> rows, Outlier& outlier) {
  std::optional<size_t> maker;
  double upstream = 1;  // The largest ratio so far in this backward pass.
  size_t at = 0;
  size_t named = 0;
  bool in_module = false;
  for (size_t row = 0; row < rows.size(); ++row) {
    const Kind kind = catalog[rows[row].tensor].kind;
    if (kind == Kind::kActivation) {
      maker.reset();
      upstream = 1;
    }
    const bool of_module = Is(kind, kOfModule) && PassOf(kind) == Pass::kBackward;
    if (!of_module && kind != Kind::kLocalGrad) continue;
    Usual& usual = sizes_[rows[row].tensor];
    const double size = rows[row].summary.rms();
    const bool is_new_peak = size > 2 * usual.peak;
    const double ratio = usual.Add(size);
    const double jump = ratio / upstream;
    // A module's weights are the first victims of what goes wrong in it.
    const bool is_better = of_module == in_module ? jump > outlier.jump
                           : of_module            ? jump > Outlier::kLeastJump
                                       : outlier.jump < std::min(jump, Outlier::kLeastJump);
    if (of_module && !maker) {
      outlier.level = std::max(outlier.level, ratio);
    } else if (is_new_peak && is_better) {
      outlier.jump = jump;
      in_module = of_module;
      at = row;
      named = kind == Kind::kActivationGrad || kind == Kind::kInputGrad ? *maker : row;
    }
    if (of_module) upstream = std::max(upstream, ratio);
    if (kind == Kind::kActivationGrad) maker = row;
  }
  if (outlier.jump < Outlier::kLeastJump) return std::nullopt;
  outlier.tensor = ModuleOf(catalog[rows[named].tensor].name);
  return Spot{at};
}

// Damaged weights raise all rows, but the hardest ones most, and for many steps. So the largest row
// must stand out from the median one, have risen much further than the others, and come out of
// calm.
std::optional<OutlierFinder::Spot> OutlierFinder::CompareRows(std::span<const TensorInfo> catalog,
                                                              std::span<const Observation> rows,
                                                              std::span<const SampledRow> sampled,
                                                              Outlier& outlier) {
  const std::vector<Weighed> all = Weigh(catalog, rows, sampled);
  if (all.size() < kFewestRows) return std::nullopt;
  const Weighed& top = *std::ranges::max_element(all, {}, &Weighed::weight);
  const double median = QuantileOf(all, &Weighed::score, 0.5);
  const double rise = largest_row_.Add(top.weight);
  const double others_rise = quartile_row_.Add(QuantileOf(all, &Weighed::weight, 0.7));
  outlier.row = median > 0 ? top.score / median : 0;
  const auto is_large = [&](const Weighed& row) { return 3 * row.weight > top.weight; };
  const auto large = std::ranges::count_if(all, is_large);
  const bool has_risen =
      rise == 0 ? large == 1 : rise > 2 * std::pow(std::max(others_rise, 1.0), 2);
  const bool was_calm = std::exchange(last_rise_, rise) < 3 && top.weight > 2 * sound_rows_peak_;
  const bool stands_out = outlier.row >= kStandsOut && has_risen && was_calm;
  sound_rows_peak_ = std::max(0.9 * sound_rows_peak_, stands_out ? 0 : top.weight);
  if (!stands_out) return std::nullopt;
  outlier.others = large - 1;
  const auto samples = static_cast<uint32_t>(top.gradient->sizes.size());
  const auto beside = std::ranges::count_if(all, [&](const Weighed& row) {
    return row.gradient == top.gradient && row.score > kStandsOut * median;
  });
  const bool is_whole_batch = beside > 1 && 2 * beside > samples;
  return Spot{top.gradient->row, is_whole_batch ? std::nullopt : std::optional(top.sample),
              samples};
}

std::vector<RareNote> OutlierFinder::RareAmong(std::span<const Note> chosen) const {
  std::vector<RareNote> rare;
  size_t bytes = 0;
  for (const Note& note : chosen) {
    const auto past = noted_.find(note.name);
    if (past == noted_.end() || note.values.size() != 1 || rare.size() == kMaxRareNotes) continue;
    const auto alike = std::ranges::count(past->second, StableHash(note.values.front()));
    const double share = static_cast<double>(alike) / static_cast<double>(past->second.size());
    const std::string text = note.name + "=" + note.values.front();
    bytes += text.size();
    if (share < 0.5 && bytes <= kMaxNoteBytes) rare.push_back({text, share});
  }
  return rare;
}

void OutlierFinder::Remember(std::span<const Note> notes) {
  for (const Note& note : notes) {
    if (note.values.empty() || (noted_.size() == kMostNoteNames && !noted_.contains(note.name))) {
      continue;
    }
    std::deque<uint64_t>& past = noted_[note.name];
    const size_t taken = std::min(note.values.size(), kValuesOfList);
    for (size_t i = 0; i < taken; ++i) {
      past.push_back(StableHash(note.values[i * note.values.size() / taken]));
    }
    while (past.size() > kRememberedValues) past.pop_front();
  }
}

}  // namespace gradwatch::shim
