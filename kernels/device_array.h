#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace gradwatch {

// Doubles on a device, for callers that have no framework to hold their ballots.
class DeviceArray {
 public:
  virtual ~DeviceArray() = default;

  virtual double* data() = 0;

  // Copies `count` values within the array, in stream order.
  virtual absl::Status Copy(size_t to, size_t from, size_t count, Stream stream) = 0;

  // Waits for `stream`.
  virtual absl::StatusOr<std::vector<double>> Read(Stream stream) = 0;
};

}  // namespace gradwatch
