#include <cmath>
#include <stdexcept>

#include "gradwatch/watch.h"
#include "kernels/ballot.h"
#include "tests/catch.h"
#include "tests/daemon/live_daemon.h"

namespace gradwatch::testing {
namespace {

TEST_CASE("wrong options are named") {
  const auto message = [](const WatchOptions& options) {
    std::unique_ptr<Watch> watch;
    const Status status = Watch::Create(options, &watch);
    REQUIRE(status.code() == Status::Code::kInvalidArgument);
    REQUIRE(watch == nullptr);
    return status.message();
  };
  REQUIRE(message({.rank = 1}) == "rank 1 of world_size 1 is not possible");
  REQUIRE(message({.world_size = 2}) == "with several ranks, give one of nccl_comm and all_reduce");
  REQUIRE(message({.address = "x"}) == "the address 'x' is neither unix:PATH nor HOST:PORT");
}

TEST_CASE("a rank with wrong input still votes, and no exception gets out") {
  const LiveDaemon daemon;
  std::vector<double> ballot;
  bool throws = false;
  std::unique_ptr<Watch> watch;
  REQUIRE_OK(Watch::Create({.address = daemon.address.ToString(),
                            .world_size = 2,
                            .all_reduce =
                                [&](double* values, size_t count, void*) {
                                  if (throws) throw std::runtime_error("no network");
                                  ballot.assign(values, values + count);
                                  return true;
                                }},
                           &watch));
  TensorId id{};
  REQUIRE_FALSE(watch->Register("w", TensorKind::kGradient, &id, Copies{0, 3}).ok());
  REQUIRE_OK(watch->Register("w", TensorKind::kGradient, &id));
  const float values[] = {3, 100, 4, 100};
  const Tensor good{.data = values, .sizes = {2}, .strides = {2}};
  REQUIRE_FALSE(watch->Observe(id, good).ok());

  StepResult result;
  for (const StepInput::Entry& wrong : std::vector<StepInput::Entry>{
           {TensorId{99}, good}, {id, {.sizes = {2}}}, {id, {.data = values, .sizes = {-1}}}}) {
    ballot.clear();
    REQUIRE(watch->EndStep({.tensors = {wrong}}).code() == Status::Code::kInvalidArgument);
    REQUIRE(ballot.at(kUnmeasured) == 1);
    REQUIRE_OK(watch->Result(&result));
    REQUIRE(std::isnan(result.grad_norm));
  }
  REQUIRE_OK(watch->EndStep({.tensors = {{id, good}}, .loss_scale = LossScale{.host = 2}}));
  REQUIRE_OK(watch->Result(&result));
  REQUIRE(result.grad_norm == Approx(2.5));

  throws = true;
  REQUIRE(watch->EndStep({}).message() == "all_reduce threw: no network");
  watch->Close();
  REQUIRE(Stored(daemon.folder.path()).steps.size() == 5);
}

}  // namespace
}  // namespace gradwatch::testing
