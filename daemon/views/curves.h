#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <vector>

#include "daemon/merge/step.h"

namespace gradwatch::daemon {

// Any number of steps' job-wide values, in a bounded number of buckets. Each keeps its extremes, so
// that a spike of one step still shows among a million.
class Curves {
 public:
  static constexpr size_t kMaxBuckets = 1600;

  static constexpr size_t kMaxCharted = 40;  // Scalars.

  // This scalar is charted even past kMaxCharted.
  void Prefer(const std::string& scalar) { charted_.insert(scalar); }

  void Add(const StepRow& step, const std::map<std::string, double>& scalars = {});
  bool leaves_out_scalars() const { return leaves_out_; }

  // A scalar's field is its name after "=".
  nlohmann::json ToJson() const;

 private:
  struct Range {
    double low = INFINITY;
    double high = -INFINITY;
    double sum = 0;
    double count = 0;

    void Add(const Range& other);
    nlohmann::json ToJson() const;
  };
  struct Bucket {
    int64_t sequence = 0;
    int64_t step = 0;
    bool overflow = false;
    std::array<Range, 4> ranges = {};
    std::map<std::string, Range> scalars = {};
  };

  void Halve();

  std::vector<Bucket> buckets_;
  uint64_t width_ = 1;
  uint64_t seen_ = 0;
  std::set<std::string> charted_;
  bool leaves_out_ = false;
};

}  // namespace gradwatch::daemon
