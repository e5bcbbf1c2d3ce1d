// The calls that wait for the device. None of them is part of a watched step.
#include "absl/strings/str_cat.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/table.h"

namespace gradwatch::cuda {
namespace {

template <class T>
absl::StatusOr<std::vector<T>> Download(const T* from, size_t count, Stream opaque) {
  auto* const stream = static_cast<cudaStream_t>(opaque);
  std::vector<T> values(count);
  GW_CUDA(cudaMemcpyAsync(values.data(), from, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
  GW_CUDA(cudaStreamSynchronize(stream));
  return values;
}

class CudaArray final : public DeviceArray {
 public:
  CudaArray(int device, size_t size) : device_(device), size_(size) {}

  // A vote or a graph may still use it, and freeing would wait for those. It is a few bytes a rank.
  ~CudaArray() override { arena_.Abandon(); }

  absl::Status Allocate(const double* values) { return arena_.OnDevice(data_, size_, values); }

  double* data() override { return data_; }

  absl::Status Copy(size_t to, size_t from, size_t count, Stream stream) override {
    const DeviceScope scope(device_);
    GW_RETURN_IF_ERROR(scope.status());
    GW_CUDA(cudaMemcpyAsync(data_ + to, data_ + from, count * sizeof(double),
                            cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Read(Stream stream) override {
    const DeviceScope scope(device_);
    GW_RETURN_IF_ERROR(scope.status());
    return Download(data_, size_, stream);
  }

 private:
  const int device_;
  const size_t size_;
  Arena arena_;
  double* data_ = nullptr;
};

}  // namespace

std::string Build() {
  return absl::StrCat("CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, " for ",
                      GRADWATCH_CUDA_TARGETS);
}

absl::StatusOr<std::vector<Summary>> Summarize(int device, std::span<const Reading> readings,
                                               Stream stream) {
  if (readings.empty()) return std::vector<Summary>{};
  const DeviceScope scope(device);
  GW_RETURN_IF_ERROR(scope.status());
  std::vector<Task> tasks;
  for (const Reading& reading : readings) tasks.push_back({reading, {}, uint32_t(tasks.size())});
  Arena arena;
  Row* rows = nullptr;
  GW_RETURN_IF_ERROR(arena.OnDevice(rows, tasks.size()));
  GW_RETURN_IF_ERROR(Table(arena).Run(tasks, {.rows = rows}, static_cast<cudaStream_t>(stream)));
  const absl::StatusOr<std::vector<Row>> fetched = Download(rows, tasks.size(), stream);
  if (!fetched.ok()) return fetched.status();
  std::vector<Summary> summaries;
  for (const Row& row : *fetched) summaries.push_back(row.summary);
  return summaries;
}

absl::StatusOr<std::unique_ptr<DeviceArray>> MakeArray(int device, std::span<const double> values) {
  const DeviceScope scope(device);
  GW_RETURN_IF_ERROR(scope.status());
  auto array = std::make_unique<CudaArray>(device, values.size());
  GW_RETURN_IF_ERROR(array->Allocate(values.data()));
  return array;
}

}  // namespace gradwatch::cuda
