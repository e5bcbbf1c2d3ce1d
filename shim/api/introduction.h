#pragma once

#include <span>
#include <string>
#include <vector>

#include "proto/address.h"
#include "proto/records.h"

namespace gradwatch::shim {

// How ranks that share nothing but a sum agree on who they are. Each fills in its part of an array
// of doubles: rank 0 the job's names, and every rank a hash of its node.
class Introduction {
 public:
  Introduction(const std::string& job, const Address& address, uint32_t rank, uint32_t world_size);

  std::vector<double> Offer() const;

  // From the sum of all ranks' offers.
  Hello Conclude(std::span<const double> sum) const;

 private:
  Hello own_;
  double node_;
};

}  // namespace gradwatch::shim
