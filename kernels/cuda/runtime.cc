#include "kernels/cuda/runtime.h"

#include <dlfcn.h>

#include <cstring>

#include "absl/strings/str_cat.h"

namespace gradwatch::cuda {
namespace {

// The driver's cuCtxGetCurrent and cuCtxSetCurrent, if the runtime has loaded it. Going back by
// cudaSetDevice would make a context, and take its memory, on a device that the job never used.
struct Contexts {
  int (*get)(void**) = nullptr;
  int (*set)(void*) = nullptr;
};

const Contexts& DriverContexts() {
  static const Contexts contexts = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver == nullptr) return Contexts{};
    return Contexts{reinterpret_cast<int (*)(void**)>(dlsym(driver, "cuCtxGetCurrent")),
                    reinterpret_cast<int (*)(void*)>(dlsym(driver, "cuCtxSetCurrent"))};
  }();
  return contexts;
}

}  // namespace

absl::Status StatusOf(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  if (error == cudaErrorInsufficientDriver) {
    return absl::UnavailableError(absl::StrCat("there is no NVIDIA driver for CUDA ",
                                               CUDART_VERSION / 1000, " on this machine"));
  }
  const absl::string_view text = call;
  return absl::UnavailableError(
      absl::StrCat(text.substr(0, text.find('(')), ": ", cudaGetErrorString(error)));
}

DeviceScope::DeviceScope(int device) {
  int current = 0;
  status_ = StatusOf(cudaGetDevice(&current), "cudaGetDevice");
  if (!status_.ok() || current == device) return;
  if (DriverContexts().get != nullptr) DriverContexts().get(&previous_context_);
  status_ = StatusOf(cudaSetDevice(device), "cudaSetDevice");
  if (status_.ok()) previous_device_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_device_ < 0) return;
  if (DriverContexts().set != nullptr) {
    DriverContexts().set(previous_context_);
  } else {
    cudaSetDevice(previous_device_);
  }
}

Arena::~Arena() {
  const BesideCapture beside_capture;
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  for (void* pointer : on_device_) cudaFree(pointer);
  for (void* pointer : on_host_) cudaFreeHost(pointer);
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
}

void Arena::Abandon() {
  on_device_.clear();
  on_host_.clear();
}

absl::Status Arena::Device(void*& pointer, size_t bytes, const void* initial) {
  const BesideCapture beside_capture;
  if (stream_ == nullptr) GW_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  GW_CUDA(cudaMalloc(&pointer, bytes));
  on_device_.push_back(pointer);
  if (initial == nullptr) {
    GW_CUDA(cudaMemsetAsync(pointer, 0, bytes, stream_));
  } else {
    GW_CUDA(cudaMemcpyAsync(pointer, initial, bytes, cudaMemcpyHostToDevice, stream_));
  }
  GW_CUDA(cudaStreamSynchronize(stream_));
  return absl::OkStatus();
}

absl::Status Arena::Host(void*& pointer, size_t bytes) {
  const BesideCapture beside_capture;
  GW_CUDA(cudaHostAlloc(&pointer, bytes, cudaHostAllocMapped | cudaHostAllocPortable));
  on_host_.push_back(pointer);
  std::memset(pointer, 0, bytes);
  return absl::OkStatus();
}

absl::Status Arena::NewEvent(cudaEvent_t& event) {
  GW_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  events_.push_back(event);
  return absl::OkStatus();
}

}  // namespace gradwatch::cuda
