// A step that holds only updates, on the real back end or the emulated one.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/cuda.h"
#include "tests/catch.h"

namespace gradwatch::testing {

// The readings' pointers are the device's.
inline std::vector<Row> MeasureUpdatesWithCuda(std::span<const UpdateReading> readings) {
  const auto backend = cuda::MakeBackend(0);
  const auto ballot = cuda::MakeArray(0, std::vector<double>(kVoteSize));
  REQUIRE_OK(backend.status());
  REQUIRE_OK(ballot.status());
  REQUIRE_OK((*backend)->MeasureUpdates(readings, 0, nullptr));
  REQUIRE_OK((*backend)->Vote({}, readings.size(), (*ballot)->data(), 0, nullptr));
  REQUIRE_OK((*backend)->Publish(0, readings.size(), (*ballot)->data(), {}, nullptr));
  REQUIRE(cudaStreamSynchronize(nullptr) == cudaSuccess);
  Frame frame;
  REQUIRE((*backend)->Collect(frame));
  REQUIRE_FALSE(SawNonFinite(frame.header.tally));
  return frame.rows;
}

}  // namespace gradwatch::testing
