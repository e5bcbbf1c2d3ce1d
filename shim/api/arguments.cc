#include "shim/api/arguments.h"

#include <filesystem>

#include <utility>

#include "absl/strings/str_cat.h"
#include "proto/records.h"

namespace gradwatch::shim {
namespace {

constexpr std::pair<TensorKind, Kind> kPublicKinds[] = {
    {TensorKind::kActivation, Kind::kActivation},
    {TensorKind::kActivationGradient, Kind::kActivationGrad},
    {TensorKind::kLocalGradient, Kind::kLocalGrad},
    {TensorKind::kGradient, Kind::kGrad},
    {TensorKind::kParameter, Kind::kParam},
    {TensorKind::kOptimizerState, Kind::kOptimizerState},
    {TensorKind::kInput, Kind::kInput},
    {TensorKind::kInputGradient, Kind::kInputGrad},
    {TensorKind::kClippedGradient, Kind::kClippedGrad},
};

}  // namespace

absl::StatusOr<Kind> KindOf(TensorKind kind) {
  for (const auto& [theirs, ours] : kPublicKinds) {
    if (theirs == kind) return ours;
  }
  return absl::InvalidArgumentError("a tensor's kind is unknown");
}

absl::StatusOr<Schedule> ScheduleOf(const WatchOptions& options) {
  Schedule schedule;
  for (const auto& [theirs, steps] : options.every) {
    const absl::StatusOr<Kind> kind = KindOf(theirs);
    if (!kind.ok()) return kind.status();
    schedule.SetEvery(*kind, steps);
  }
  schedule.SetHistogramsEvery(options.histogram_every);
  return schedule;
}

absl::StatusOr<Reading> ReadingOf(const Tensor& tensor, Scale scale) {
  const auto wrong = [](const char* what) { return absl::InvalidArgumentError(what); };
  if (static_cast<size_t>(tensor.type) >= std::size(kDTypeNames)) {
    return wrong("a tensor's type is unknown");
  }
  const auto dtype = static_cast<DType>(tensor.type);
  int64_t count = 1;
  for (const int64_t size : tensor.sizes) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count))
      return wrong("a tensor's sizes are impossible");
  }
  if (count > 0 &&
      (tensor.data == nullptr || reinterpret_cast<uintptr_t>(tensor.data) % SizeOf(dtype) != 0)) {
    return wrong("a tensor's data is null, or not aligned for its type");
  }
  if (tensor.strides.empty())
    return Reading{TensorView::Contiguous(tensor.data, dtype, count), scale};
  if (tensor.strides.size() != tensor.sizes.size())
    return wrong("a tensor's strides and sizes differ in number");
  const auto view = TensorView::Strided(tensor.data, dtype, tensor.sizes, tensor.strides);
  if (!view) return wrong("a strided tensor has more than 8 dimensions");
  return Reading{*view, scale};
}

absl::StatusOr<std::string> PathOf(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  std::string whole = path;
  if (!Checkpoint{path}.is_url()) whole = fs::weakly_canonical(fs::absolute(path, error), error);
  if (path.empty() || error || whole.size() > kMaxPathBytes || path.find('\0') != path.npos) {
    return absl::InvalidArgumentError("a checkpoint's path is empty, too long, or not a path");
  }
  return whole;
}

absl::Status CheckOptions(const WatchOptions& options) {
  if (options.rank < 0 || options.rank >= options.world_size ||
      static_cast<uint32_t>(options.world_size) > kMaxWorldSize) {
    return absl::InvalidArgumentError(absl::StrCat("rank ", options.rank, " of world_size ",
                                                   options.world_size, " is not possible"));
  }
  if (options.world_size > 1 && (options.nccl_comm != nullptr) == bool{options.all_reduce}) {
    return absl::InvalidArgumentError("with several ranks, give one of nccl_comm and all_reduce");
  }
  if (options.nccl_comm != nullptr && options.cuda_device < 0) {
    return absl::InvalidArgumentError("nccl_comm needs cuda_device");
  }
  return absl::OkStatus();
}

}  // namespace gradwatch::shim
