#include "shim/api/channel.h"

namespace gradwatch::shim {

absl::StatusOr<std::unique_ptr<Channel>> MakeNcclChannel(void* /*parent*/, int /*rank*/) {
  return absl::UnavailableError("gradwatch was built without nccl.h; pass all_reduce instead");
}

}  // namespace gradwatch::shim
