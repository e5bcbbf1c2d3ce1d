#pragma once

#include <memory>

#include "kernels/backend.h"

namespace gradwatch::cpu {

// A back end for host memory. Its stream is the calling thread, so work is done on return.
std::unique_ptr<Backend> MakeBackend(int threads);

}  // namespace gradwatch::cpu
