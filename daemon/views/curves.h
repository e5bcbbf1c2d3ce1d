#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// Any number of steps' job-wide values, in a bounded number of buckets. Each keeps its extremes, so
// that a spike of one step still shows among a million.
class Curves {
 public:
  static constexpr size_t kMaxBuckets = 1600;

  void Add(const StepRow& step);
  nlohmann::json ToJson() const;

 private:
  struct Range {
    double low = INFINITY;
    double high = -INFINITY;
    double sum = 0;
    double count = 0;

    void Add(const Range& other);
  };
  struct Bucket {
    int64_t sequence = 0;
    int64_t step = 0;
    bool overflow = false;
    std::array<Range, 4> ranges = {};
  };

  void Halve();

  std::vector<Bucket> buckets_;
  uint64_t width_ = 1;
  uint64_t seen_ = 0;
};

}  // namespace gradwatch::daemon
