// Runs the table of kernel tests on a real GPU. With none, it exits with CTest's status for a skip.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>

#include "kernels/cuda/cuda.h"
#include "tests/catch.h"
#include "tests/kernels/cuda/bare_step.h"
#include "tests/kernels/device.h"

namespace gradwatch::testing {
namespace {

[[maybe_unused]] const bool kHasGpu = [] {
  int devices = 0;
  const cudaError_t error = cudaGetDeviceCount(&devices);
  if (error == cudaSuccess && devices > 0) return true;
  std::printf("SKIPPED: there is no GPU (%s)\n", cudaGetErrorString(error));
  std::exit(77);  // NOLINT(concurrency-mt-unsafe)
}();

// Copies the memory that a view spans, at the same distance from a 16-byte boundary.
std::shared_ptr<void> Upload(TensorView& view) {
  const int size = SizeOf(view.dtype);
  int64_t low = 0;
  int64_t high = 0;
  for (int dim = 0; dim < view.dims && view.count > 0; ++dim) {
    (view.strides[dim] < 0 ? low : high) += (view.sizes[dim] - 1) * view.strides[dim] * size;
  }
  const char* const first = static_cast<const char*>(view.data) + low;
  const size_t bytes = view.count == 0 ? 0 : high - low + size;
  const size_t misalignment = reinterpret_cast<uintptr_t>(first) % 16;
  void* memory = nullptr;
  REQUIRE(cudaMalloc(&memory, misalignment + bytes + 1) == cudaSuccess);
  char* const copy = static_cast<char*>(memory) + misalignment;
  REQUIRE(cudaMemcpy(copy, first, bytes, cudaMemcpyHostToDevice) == cudaSuccess);
  view.data = copy - low;
  return {memory, cudaFree};
}

std::vector<Summary> Summarize(std::span<const Reading> on_host) {
  std::vector<Reading> readings(on_host.begin(), on_host.end());
  std::vector<std::shared_ptr<void>> memory;
  memory.reserve(readings.size());
  for (Reading& reading : readings) memory.push_back(Upload(reading.view));
  const auto summaries = cuda::Summarize(0, readings, nullptr);
  REQUIRE_OK(summaries.status());
  return *summaries;
}

std::vector<Row> MeasureUpdates(std::span<const UpdateReading> on_host) {
  std::vector<UpdateReading> readings(on_host.begin(), on_host.end());
  std::vector<std::shared_ptr<void>> memory;
  const auto upload = [&](const void* data, DType dtype, int64_t count) {
    TensorView view = TensorView::Contiguous(data, dtype, count);
    memory.push_back(Upload(view));
    return view.data;
  };
  for (UpdateReading& reading : readings) {
    for (int part = 0; part < UpdateReading::kParts; ++part) {
      reading.data[part] = upload(reading.data[part], reading.dtypes[part], reading.count);
    }
    for (Scale* const scale : {&reading.rate, &reading.steps}) {
      if (scale->device == nullptr) continue;
      scale->device = static_cast<const float*>(upload(scale->device, DType::kFloat32, 1));
    }
  }
  return MeasureUpdatesWithCuda(readings);
}

std::vector<Row> MeasureSamples(Reading reading, const Samples& samples) {
  const std::shared_ptr<void> memory = Upload(reading.view);
  return MeasureSamplesWithCuda(reading, samples);
}

}  // namespace

std::vector<Device> Devices() { return {{"cuda:0", Summarize, MeasureUpdates, MeasureSamples}}; }

}  // namespace gradwatch::testing
