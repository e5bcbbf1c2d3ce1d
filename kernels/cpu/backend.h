#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/device_array.h"

namespace gradwatch::cpu {

// A back end for host memory. Its stream is the calling thread, so work is done on return.
std::unique_ptr<Backend> MakeBackend(int threads);

std::unique_ptr<DeviceArray> MakeArray(std::span<const double> values);

}  // namespace gradwatch::cpu
