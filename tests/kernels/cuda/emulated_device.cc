#include "kernels/cuda/cuda.h"
#include "tests/catch.h"
#include "tests/kernels/cuda/bare_step.h"
#include "tests/kernels/device.h"

namespace gradwatch::testing {

std::vector<Device> Devices() {
  const auto summarize = [](std::span<const Reading> readings) {
    const auto summaries = cuda::Summarize(0, readings, nullptr);
    REQUIRE_OK(summaries.status());
    return *summaries;
  };
  // A prime, so that a thinned sweep still meets every offset and format.
  return {{"emulated CUDA", summarize, MeasureUpdatesWithCuda, MeasureSamplesWithCuda, 5}};
}

}  // namespace gradwatch::testing
