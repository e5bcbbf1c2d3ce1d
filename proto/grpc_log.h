#pragma once

#include <grpc/support/log.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>

#include "base/text.h"

#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR >= 65
#include "absl/log/globals.h"
#endif

namespace gradwatch {

// Later releases of gRPC log through Abseil, which a job may use too. It keeps its warnings.
enum class Silence { kInAJob, kAll };

// gRPC reports a busy port with many lines of its own internals, and logs every failed handshake.
inline void SilenceGrpc([[maybe_unused]] Silence silence) {
  if (!Variable("GRPC_VERBOSITY").empty()) return;
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR >= 65
  using Level = absl::LogSeverityAtLeast;
  absl::SetMinLogLevel(silence == Silence::kAll ? Level::kFatal
                                                : std::max(absl::MinLogLevel(), Level::kWarning));
#else
  gpr_set_log_function([](gpr_log_func_args*) {});
#endif
}

}  // namespace gradwatch
