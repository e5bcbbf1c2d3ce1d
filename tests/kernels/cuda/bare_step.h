// A step that holds only updates or samples, on the real back end or the emulated one.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/cuda.h"
#include "tests/catch.h"

namespace gradwatch::testing {

// `fill` writes that many rows.
template <class Fill>
std::vector<Row> RowsOfStep(uint32_t rows, Fill fill) {
  const auto backend = cuda::MakeBackend(0);
  const auto ballot = cuda::MakeArray(0, std::vector<double>(kVoteSize));
  REQUIRE_OK(backend.status());
  REQUIRE_OK(ballot.status());
  REQUIRE_OK(fill(**backend));
  REQUIRE_OK((*backend)->Vote({}, rows, (*ballot)->data(), 0, nullptr));
  REQUIRE_OK((*backend)->Publish(0, rows, (*ballot)->data(), {}, nullptr));
  REQUIRE(cudaStreamSynchronize(nullptr) == cudaSuccess);
  Frame frame;
  REQUIRE((*backend)->Collect(frame));
  REQUIRE_FALSE(SawNonFinite(frame.header.tally));
  return frame.rows;
}

// The pointers are the device's.
inline std::vector<Row> MeasureUpdatesWithCuda(std::span<const UpdateReading> readings) {
  return RowsOfStep(readings.size(),
                    [&](Backend& backend) { return backend.MeasureUpdates(readings, 0, nullptr); });
}

inline std::vector<Row> MeasureSamplesWithCuda(const Reading& reading, const Samples& samples) {
  return RowsOfStep(1 + RowsOfSamples(samples.count), [&](Backend& backend) {
    return backend.ObserveBySample({reading}, samples, 0, nullptr);
  });
}

}  // namespace gradwatch::testing
