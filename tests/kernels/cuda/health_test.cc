// What the back end takes from a device, and what it says about one that is not well.
#include <array>

#include "absl/strings/match.h"
#include "tests/kernels/cuda/trainer.h"

namespace gradwatch::testing {
namespace {

TEST_CASE("memory is freed only if the device is done with it") {
  const bool done = GENERATE(true, false);
  Trainer trainer;
  cudaStream_t stream = NewStream();
  trainer.EndStep({trainer.Make(1, stream)}, stream);
  if (done) Run(stream);
  TakeCounts();
  trainer.backend().reset();
  const CallCounts counts = TakeCounts();
  REQUIRE(counts.syncs == 0);
  REQUIRE((counts.frees > 0) == done);
}

TEST_CASE("the self-check passes a good device, fails a bad one, and leaves the current one") {
  REQUIRE_OK(cuda::SelfCheck(0));
  TakeCounts();
  REQUIRE_OK(cuda::SelfCheck(0));
  REQUIRE(TakeCounts() == CallCounts{});
  REQUIRE(absl::IsInternal(cuda::SelfCheck(kBrokenDevice)));
  int device = -1;
  cudaGetDevice(&device);
  REQUIRE(device == 0);
}

TEST_CASE("the self-check runs the kernels that make the flag and the norm") {
  TakeCounts();
  REQUIRE_OK(cuda::SelfCheck(1));
  // A good step and a bad one: transient, voted, ballot, histogram, conditional and seal.
  // Then one with updates, ballot and seal.
  REQUIRE(TakeCounts().launches == 2 * 6 + 3);
}

TEST_CASE("an old driver is named with both versions, and can still hold a ballot") {
  const Failure failure(cudaErrorInsufficientDriver);
  const absl::Status status = cuda::MakeBackend(0).status();
  REQUIRE(absl::StartsWith(status.message(), "the NVIDIA driver is for CUDA 11.4, and"));
  REQUIRE(absl::StrContains(status.message(), cuda::Build().substr(0, 9)));

  const std::array values = {1.0, 2.0};
  const auto array = cuda::MakeArray(0, values);
  REQUIRE_OK(array.status());
  REQUIRE_OK((*array)->Copy(0, 1, 1, nullptr));
  REQUIRE(*(*array)->Read(nullptr) == std::vector<double>{2, 2});
}

TEST_CASE("a full device is said to be full, and is checked again later") {
  {
    const Failure failure(cudaErrorMemoryAllocation);
    REQUIRE(absl::IsResourceExhausted(cuda::SelfCheck(2)));
    REQUIRE(absl::IsResourceExhausted(cuda::MakeBackend(2).status()));
  }
  REQUIRE_OK(cuda::SelfCheck(2));
}

TEST_CASE("an error that an earlier kernel left is told apart from our own") {
  Trainer trainer;
  const Task task = trainer.Make(1, nullptr);
  const Failure failure(GENERATE(cudaErrorAssert, cudaErrorIllegalAddress));
  REQUIRE(absl::IsAborted(trainer.backend()->Observe({&task, 1}, 1, nullptr)));
}

}  // namespace
}  // namespace gradwatch::testing
