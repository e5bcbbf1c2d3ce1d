#include <array>
#include <atomic>
#include <barrier>
#include <cmath>
#include <fstream>
#include <stdexcept>
#include <thread>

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

TEST_CASE("ranks that observe from several threads deliver every step across a daemon's restart") {
  constexpr int kRanks = 2;
  constexpr int kSteps = 60;
  LiveDaemon daemon;
  std::barrier meeting(kRanks);
  std::array<std::vector<double>, kRanks> offers;
  std::atomic<int> failures = 0;
  const auto check = [&](const Status& status) { failures += status.ok() ? 0 : 1; };

  const auto train = [&](int rank, const std::string& address) {
    const auto all_reduce = [&](double* values, size_t count, void*) {
      offers[rank].assign(values, values + count);
      meeting.arrive_and_wait();
      for (size_t i = 0; i < count; ++i) values[i] = offers[0][i] + offers[1][i];
      meeting.arrive_and_wait();
      return true;
    };
    std::unique_ptr<Watch> watch;
    check(Watch::Create(
        {.address = address, .rank = rank, .world_size = kRanks, .all_reduce = all_reduce},
        &watch));
    std::array<TensorId, 3> ids{};
    check(watch->Register("a", TensorKind::kActivation, &ids[0]));
    check(watch->Register("b", TensorKind::kActivation, &ids[1]));
    check(watch->Register("w", TensorKind::kGradient, &ids[2]));
    const std::vector<float> values(1000, 0.5F);
    const Tensor tensor{.data = values.data(), .sizes = {1000}};
    for (int step = 0; step < kSteps; ++step) {
      std::thread hook([&] { check(watch->Observe(ids[0], tensor)); });
      check(watch->Observe(ids[1], tensor));
      hook.join();
      check(watch->EndStep({.tensors = {{ids[2], tensor}}}));
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      if (rank == 0 && step == kSteps / 2) {
        daemon.server.reset();
        daemon.server = daemon::IngestServer::Start({daemon.address}, *daemon.node).value();
      }
    }
    watch->Close();
  };
  std::thread second(train, 1, daemon.address.ToString());
  train(0, daemon.address.ToString());
  second.join();

  REQUIRE(failures == 0);
  const Stored stored(daemon.folder.path());
  REQUIRE(stored.steps.size() == kSteps);
  for (int step = 0; step < kSteps; ++step) {
    const daemon::ClosedStep recorded = stored.history.Recorded(step).value();
    REQUIRE(recorded.ranks.size() == kRanks);
    REQUIRE(recorded.tensors.size() == 3);
  }
}

TEST_CASE("a trainer hears of an incident with its sample and its checkpoint, and is stopped") {
  const LiveDaemon daemon;
  std::unique_ptr<Watch> watch;
  REQUIRE_OK(
      Watch::Create({.address = daemon.address.ToString(), .stop_on = StopOn::kCritical}, &watch));
  TensorId input{}, weight{}, gradient{};
  REQUIRE_OK(watch->Register("input", TensorKind::kInput, &input));
  REQUIRE_OK(watch->Register("w", TensorKind::kParameter, &weight));
  REQUIRE_OK(watch->Register("w", TensorKind::kGradient, &gradient));
  const float good[] = {1, 2, 3, 4}, bad[] = {1, 2, NAN, 4};
  const Tensor weights{.data = good, .sizes = {2, 2}};
  const std::string file = daemon.folder.path() + "/step-2";

  int step = 0;
  for (StepResult result; !result.stop && step < 1000; ++step) {
    const Tensor values{.data = step < 5 ? good : bad, .sizes = {2, 2}};
    REQUIRE_OK(watch->Note("id", {"first", "second"}));
    REQUIRE_OK(watch->Observe(input, values));
    REQUIRE_OK(watch->EndStep({.tensors = {{gradient, values}, {weight, weights}}}));
    REQUIRE_OK(watch->Result(&result));
    watch->SetApplied(!result.stop);
    if (step == 2) {
      watch->SetPaused(true);
      std::ofstream(file) << "weights";
      REQUIRE_OK(watch->Checkpoint(file, {{weight, weights}}));
      watch->SetPaused(false);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  REQUIRE(step > 5);
  REQUIRE(step < 1000);

  std::vector<std::string> incidents;
  for (int tries = 0; incidents.empty() && tries < 1000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    REQUIRE_OK(watch->Incidents(&incidents));
  }
  REQUIRE_FALSE(incidents.empty());
  INFO(incidents[0]);
  for (const std::string& word : {std::string("overflow"), std::string("second"), file}) {
    REQUIRE(incidents[0].find(word) != std::string::npos);
  }
}

}  // namespace
}  // namespace gradwatch::testing
