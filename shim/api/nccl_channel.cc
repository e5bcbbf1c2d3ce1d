#include <dlfcn.h>
#include <nccl.h>

#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "shim/api/channel.h"

namespace gradwatch::shim {
namespace {

// PyTorch loads NCCL privately, so the global scope may lack it.
template <class Function>
absl::Status Find(const char* name, Function& function) {
  void* symbol = dlsym(RTLD_DEFAULT, name);
  if (symbol == nullptr) {
    void* const library = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    symbol = library == nullptr ? nullptr : dlsym(library, name);
  }
  function = reinterpret_cast<Function>(symbol);
  if (symbol != nullptr) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "the process has no ", name, ": it needs a shared NCCL 2.18 or later, or else all_reduce"));
}

class NcclChannel final : public Channel {
 public:
  // The communicator is left to the end of the process. ncclCommDestroy would wait for ranks that
  // may be dead, and ncclCommAbort would break a vote that live ones are still in.
  ~NcclChannel() override = default;

  absl::Status Open(ncclComm_t parent, int rank) {
    decltype(&ncclCommSplit) split = nullptr;
    GW_RETURN_IF_ERROR(Find("ncclCommSplit", split));
    GW_RETURN_IF_ERROR(Find("ncclAllReduce", all_reduce_));
    GW_RETURN_IF_ERROR(Find("ncclCommGetAsyncError", async_error_));
    GW_RETURN_IF_ERROR(Find("ncclGetErrorString", error_string_));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    // "Blocking" means that a call has been enqueued when it returns, as stream order needs.
    config.blocking = 1;
    config.minCTAs = config.maxCTAs = 1;  // NCCL sizes its buffers by this.
    ncclResult_t result = split(parent, /*color=*/0, /*key=*/rank, &comm_, &config);
    // From a non-blocking parent, the split goes on in the background.
    for (bool first = result == ncclSuccess; first || result == ncclInProgress; first = false) {
      std::this_thread::yield();
      GW_RETURN_IF_ERROR(Check("ncclCommGetAsyncError", async_error_(parent, &result)));
    }
    return Check("ncclCommSplit", result);
  }

  absl::Status Sum(double* values, size_t count, Stream stream) override {
    // A network error comes after the call that met it. Nothing enqueued after one may complete.
    ncclResult_t earlier = ncclSuccess;
    GW_RETURN_IF_ERROR(Check("ncclCommGetAsyncError", async_error_(comm_, &earlier)));
    GW_RETURN_IF_ERROR(Check("an earlier vote", earlier));
    return Check("ncclAllReduce", all_reduce_(values, values, count, ncclFloat64, ncclSum, comm_,
                                              static_cast<cudaStream_t>(stream)));
  }

 private:
  absl::Status Check(const char* what, ncclResult_t result) const {
    if (result == ncclSuccess) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat(what, " failed: ", error_string_(result)));
  }

  decltype(&ncclAllReduce) all_reduce_ = nullptr;
  decltype(&ncclCommGetAsyncError) async_error_ = nullptr;
  decltype(&ncclGetErrorString) error_string_ = nullptr;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Channel>> MakeNcclChannel(void* parent, int rank) {
  auto channel = std::make_unique<NcclChannel>();
  GW_RETURN_IF_ERROR(channel->Open(static_cast<ncclComm_t>(parent), rank));
  return channel;
}

}  // namespace gradwatch::shim
