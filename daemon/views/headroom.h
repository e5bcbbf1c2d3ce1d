#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// The worst that each tensor has been over some steps, for the page's Headroom view: how near to
// the top of a format, and how much of it would round to zero there.
class WorstCases {
 public:
  // The formats that a reader can choose, beside the tensors' own.
  static constexpr DType kFormats[] = {DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2};

  explicit WorstCases(const Roster& roster) : roster_(roster) {}

  // In order of sequence.
  void Add(const ClosedStep& step);

  // The page's script joins this JSON with that of later steps, so each row has a key and a
  // badness.
  nlohmann::json ToJson() const;

 private:
  struct Worst {
    double badness = 0;
    double value = 0;
    int64_t step = 0;
    DType dtype = DType::kFloat32;
  };
  using ByTensor = std::map<uint32_t, Worst>;

  void AddTensor(const Observation& seen, const ClosedStep& step, bool overflowed);
  nlohmann::json Nearest(std::optional<DType> format, bool gradients) const;
  nlohmann::json Underflows() const;

  const Roster& roster_;
  ByTensor largest_;     // By magnitude,
  ByTensor fullest_;     // by share of their own format's range,
  ByTensor underflows_;  // and by the share of their elements that underflow.
  // A record does not name the format that it counts underflow for. Its values rule the others out.
  std::vector<DType> counted_for_{std::begin(kFormats), std::end(kFormats)};
  uint64_t steps_ = 0;
  uint64_t steps_with_inner_ = 0;
};

}  // namespace gradwatch::daemon
