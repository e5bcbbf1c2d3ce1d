// The C++ interface gives the answers that the Python one gives.
#include <array>
#include <barrier>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <thread>

#include "gradwatch/watch.h"
#include "tests/catch.h"
#include "tests/daemon/live_daemon.h"

namespace gradwatch::testing {
namespace {

constexpr float kGood[] = {1, 2, 4, 4};
constexpr float kBad[] = {1, NAN, 4, 4};

Tensor Of(const float* values) { return {.data = values, .sizes = {4}}; }

// Catch's checks are for the main thread.
void Must(const Status& status) {
  if (!status.ok()) std::abort();
}

TensorId Register(Watch& watch, const char* name, TensorKind kind,
                  std::optional<Copies> copies = {}) {
  TensorId id{};
  Must(watch.Register(name, kind, &id, copies));
  return id;
}

// Runs two ranks to their end. With `disable_second`, rank 1 has GRADWATCH_DISABLE set.
void OnTwoRanks(const LiveDaemon& daemon, const std::function<void(int, Watch&)>& train,
                bool disable_second = false) {
  std::barrier meeting(2);
  std::array<std::vector<double>, 2> offers;
  const auto run = [&](int rank) {
    bool created = false;
    const auto all_reduce = [&](double* values, size_t count, void*) {
      offers[rank].assign(values, values + count);
      meeting.arrive_and_wait();
      for (size_t i = 0; i < count; ++i) values[i] = offers[0][i] + offers[1][i];
      meeting.arrive_and_wait();
      if (!created && rank == 1) {
        meeting.arrive_and_wait();  // Until rank 0 has read the environment.
        if (disable_second) setenv("GRADWATCH_DISABLE", "1", 1);  // NOLINT(concurrency-mt-unsafe)
      }
      return true;
    };
    std::unique_ptr<Watch> watch;
    Must(Watch::Create({.address = daemon.address.ToString(),
                        .rank = rank,
                        .world_size = 2,
                        .all_reduce = all_reduce},
                       &watch));
    created = true;
    if (rank == 0) meeting.arrive_and_wait();
    train(rank, *watch);
  };
  // It has its place before any thread starts, so that setting it moves nothing.
  setenv("GRADWATCH_DISABLE", "0", 1);  // NOLINT(concurrency-mt-unsafe)
  std::thread second(run, 1);
  run(0);
  second.join();
  setenv("GRADWATCH_DISABLE", "0", 1);  // NOLINT(concurrency-mt-unsafe)
  daemon.node->Flush(Now());
}

TEST_CASE("a stage that only receives a NaN does not claim its origin") {
  const LiveDaemon daemon;
  OnTwoRanks(daemon, [](int rank, Watch& watch) {
    Must(watch.Observe(Register(watch, "input", TensorKind::kInput), Of(rank == 0 ? kGood : kBad)));
    for (const char* block : {"first", "second", "third"}) {
      const bool bad = rank == 1 || block == std::string("third");
      Must(watch.Observe(Register(watch, block, TensorKind::kActivation), Of(bad ? kBad : kGood)));
    }
    Must(watch.EndStep({.tensors = {{Register(watch, "w", TensorKind::kGradient), Of(kBad)}}}));
  });
  const daemon::Origin origin = Stored(daemon.folder.path()).incidents.at(0).origin.Named();
  REQUIRE(origin.ranks == std::vector<uint32_t>{0});
  REQUIRE(origin.tensor == "third");
}

TEST_CASE("a rank that is switched off is no replica mismatch") {
  const LiveDaemon daemon;
  const auto train = [](int, Watch& watch) {
    const TensorId gradient = Register(watch, "w", TensorKind::kGradient, Copies{0, 2});
    const TensorId weight = Register(watch, "w", TensorKind::kParameter, Copies{0, 2});
    for (int step = 0; step < 3; ++step) {
      Must(watch.EndStep({.tensors = {{gradient, Of(kGood)}, {weight, Of(kGood)}}}));
    }
  };
  OnTwoRanks(daemon, train, /*disable_second=*/true);
  const Stored stored(daemon.folder.path());
  REQUIRE(stored.steps.size() == 3);
  REQUIRE(stored.history.Recorded(0).value().ranks.size() == 1);
  REQUIRE(stored.incidents.empty());
}

TEST_CASE("evaluation is progress") {
  const LiveDaemon daemon;
  std::unique_ptr<Watch> watch;
  REQUIRE_OK(Watch::Create({.address = daemon.address.ToString()}, &watch));
  REQUIRE_OK(watch->EndStep({}));
  const auto last_progress = [&] {
    Seconds at = 0;
    daemon.node->Inspect([&](const daemon::Node::View& view) {
      for (const auto& [name, job] : view.jobs) {
        const daemon::Rank& rank = job.attempts().back()->roster().ranks().at(0);
        if (rank.next_sequence > 0) at = rank.last_progress;
      }
    });
    return at;
  };
  // Long after the step, which was progress too.
  const Seconds start = Now();
  while (last_progress() < start + 2 && Now() < start + 30) {
    watch->CountEvaluation();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  REQUIRE(last_progress() >= start + 2);
}

TEST_CASE("intervals, histograms, clipped gradients and scattered pieces") {
  const LiveDaemon daemon;
  std::unique_ptr<Watch> watch;
  REQUIRE_OK(Watch::Create({.address = daemon.address.ToString(),
                            .every = {{TensorKind::kActivation, 2},
                                      {TensorKind::kGradient, 3},
                                      {TensorKind::kParameter, 0},
                                      {TensorKind::kClippedGradient, 1}},
                            .histogram_every = 3},
                           &watch));
  const TensorId input = Register(*watch, "input", TensorKind::kInput);
  const TensorId output = Register(*watch, "a", TensorKind::kActivation);
  const TensorId gradient = Register(*watch, "w", TensorKind::kGradient, Copies{.scattered = true});
  const TensorId weight = Register(*watch, "w", TensorKind::kParameter);
  const TensorId clipped = Register(*watch, "w", TensorKind::kClippedGradient);
  for (int step = 0; step < 4; ++step) {
    for (const TensorId id : {input, output}) REQUIRE_OK(watch->Observe(id, Of(kGood)));
    REQUIRE_OK(watch->EndStep({.tensors = {{gradient, Of(kGood)}, {weight, Of(kGood)}}}));
    if (step == 0) REQUIRE_OK(watch->Observe(clipped, Of(kGood)));
  }
  watch->Close();

  const Stored stored(daemon.folder.path());
  std::string kinds;
  for (const daemon::StepRow& row : stored.steps) {
    REQUIRE(row.grad_norm.value() == Approx(std::sqrt(37)));
    const daemon::ClosedStep step = stored.history.Recorded(row.sequence).value();
    for (const Observation& seen : step.tensors) {
      kinds += std::string(NameOf(step.roster->tensors()[seen.tensor].kind)) + " ";
    }
    kinds += daemon::MergeHistograms(step).empty() ? "| " : "histograms | ";
  }
  REQUIRE(
      kinds ==
      "input activation grad histograms | clipped_grad | input activation | grad histograms | ");
  const daemon::ClosedStep last = stored.history.Recorded(3).value();
  REQUIRE(last.tensors.at(0).summary.abs_argmax == kNoIndex);
  REQUIRE(daemon::MergeHistograms(last).begin()->second ==
          std::map<int, uint64_t>{{0, 1}, {1, 1}, {2, 2}});
}

}  // namespace
}  // namespace gradwatch::testing
