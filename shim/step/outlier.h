#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/samples.h"
#include "shim/step/plan.h"

namespace gradwatch::shim {

// The samples of one observation.
struct SampledRow {
  size_t row;  // Among the step's observations.
  std::vector<SampleSize> sizes;
};

// Finds what stands out on this rank in a finite step: a row of the batch, a micro-batch, or a
// module in which the values or the gradient grow. Like the OriginFinder, it needs the observations
// in execution order, so it runs in the shim. The daemon decides whether the step is a spike.
class OutlierFinder {
 public:
  // Call it for every finite step, since it learns what is usual.
  std::optional<Outlier> Find(std::span<const TensorInfo> catalog,
                              std::span<const Observation> rows,
                              std::span<const SampledRow> sampled, const Vote& vote,
                              std::span<const Note> notes);

 private:
  // A positive size's past. A spike hardly moves it.
  struct Usual {
    double value = 0;
    double peak = 0;
    int steps = 0;

    // Returns `size` over what was usual, or 0 if that is not known yet.
    double Add(double size);
  };

  // A place among the observations that stands out.
  struct Spot {
    size_t row;
    std::optional<uint32_t> sample;
    uint32_t samples = 0;
  };

  std::optional<Spot> FollowValues(std::span<const TensorInfo> catalog,
                                   std::span<const Observation> rows, Outlier& outlier);
  std::optional<Spot> FollowGradient(std::span<const TensorInfo> catalog,
                                     std::span<const Observation> rows, Outlier& outlier);
  std::optional<Spot> CompareRows(std::span<const TensorInfo> catalog,
                                  std::span<const Observation> rows,
                                  std::span<const SampledRow> sampled, Outlier& outlier);
  std::vector<RareNote> RareAmong(std::span<const Note> chosen) const;
  void Remember(std::span<const Note> notes);

  std::vector<Usual> sizes_;  // By tensor.
  Usual largest_row_, quartile_row_, norm_, loss_;
  double last_rise_ = 0;                               // Of the largest row.
  double sound_rows_peak_ = 0;                         // Lately.
  std::map<std::string, std::deque<uint64_t>> noted_;  // Hashes of each name's recent values.
};

}  // namespace gradwatch::shim
