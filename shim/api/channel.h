#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace gradwatch::shim {

// How a rank's ballots reach the others. Only the training thread uses it.
class Channel {
 public:
  virtual ~Channel() = default;

  // Sums doubles on the device over all ranks, in place and in stream order.
  virtual absl::Status Sum(double* values, size_t count, Stream stream) = 0;
};

// Splits the ncclComm_t `parent`, which is collective. It uses the NCCL that the process has
// already loaded, since two copies cannot share a communicator.
absl::StatusOr<std::unique_ptr<Channel>> MakeNcclChannel(void* parent, int rank);

}  // namespace gradwatch::shim
