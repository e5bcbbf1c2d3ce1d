#include "kernels/cuda/cuda.h"

namespace gradwatch::cuda {
namespace {

absl::Status Absent() { return absl::UnimplementedError("gradwatch was built without nvcc"); }

}  // namespace

std::string Build() { return "no CUDA (built without nvcc)"; }

absl::Status SelfCheck(int /*device*/) { return Absent(); }

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(int /*device*/) { return Absent(); }

absl::StatusOr<std::vector<Summary>> Summarize(int /*device*/,
                                               std::span<const Reading> /*readings*/,
                                               Stream /*stream*/) {
  return Absent();
}

absl::StatusOr<std::unique_ptr<DeviceArray>> MakeArray(int /*device*/,
                                                       std::span<const double> /*values*/) {
  return Absent();
}

}  // namespace gradwatch::cuda
