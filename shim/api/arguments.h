// From the C++ interface's types to the shim's own. What is wrong is an InvalidArgument.
#pragma once

#include "absl/status/statusor.h"
#include "gradwatch/watch.h"
#include "kernels/task.h"
#include "shim/step/schedule.h"

namespace gradwatch::shim {

// In the one spelling that all of a file's names share, unless it is a URL.
absl::StatusOr<std::string> PathOf(const std::string& path);

absl::Status CheckOptions(const WatchOptions& options);
absl::StatusOr<Schedule> ScheduleOf(const WatchOptions& options);
absl::StatusOr<Kind> KindOf(TensorKind kind);
absl::StatusOr<Reading> ReadingOf(const Tensor& tensor, Scale scale);

}  // namespace gradwatch::shim
