#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "proto/records.h"

namespace gradwatch::shim {

// Compares the two runs that activation checkpointing makes of each block. The sender thread owns
// it. Some kernels are not deterministic, so a block counts only once it has been seen to repeat.
class Auditor {
 public:
  // The audits in a row in which a block must have repeated.
  static constexpr int kAuditsToTrust = 5;

  // For every step that is audited. Each list is in execution order.
  Audit Compare(std::span<const TensorInfo> catalog, std::span<const Observation> first_runs,
                std::span<const Observation> second_runs);

 private:
  struct Block {
    int64_t repeats = 0;  // In a row.
    int64_t needed = kAuditsToTrust;

    bool trusted() const { return repeats >= needed; }
  };

  std::map<std::string, Block, std::less<>> blocks_;
  int64_t audits_ = 0;
};

}  // namespace gradwatch::shim
