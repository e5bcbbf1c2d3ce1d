#include "tests/fuzz/ingest.h"

#include <atomic>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>

#include "daemon/ingest/open_streams.h"
#include "daemon/ingest/scheduler.h"
#include "tests/catch.h"
#include "tests/fuzz/mutate.h"

namespace gradwatch::testing {
namespace {

using daemon::OpenStreams;
using daemon::Scheduler;

TEST_CASE("a recorded stream, changed at random, never breaks the daemon") {
  std::stringstream recording;
  recording << std::ifstream(GRADWATCH_FIXTURES "/v1/streams/two-ranks").rdbuf();
  REQUIRE(FuzzIngest(recording.str()).value() == 6);

  std::mt19937 random(6);
  int whole = 0;
  for (int round = 0; round < 300; ++round) {
    std::string frames = recording.str();
    for (int i = 0; i <= round % 8; ++i) {
      if (round % 3 == 0) {
        frames[random() % frames.size()] = static_cast<char>(random());
      } else {
        frames = MutateField(frames, random);
      }
    }
    const absl::StatusOr<uint64_t> steps = FuzzIngest(frames);
    CAPTURE(round);
    REQUIRE_OK(steps.status());
    whole += *steps == 6 ? 1 : 0;
  }
  // Some changes were taken, and some refused.
  REQUIRE((whole > 0 && whole < 300));
}

TEST_CASE("a rate allows a burst, then delays, then refuses, and reconnecting does not help") {
  Scheduler scheduler(100);
  const auto charge = [&](uint64_t attempt, double now) {
    scheduler.Prune(now);
    return scheduler.Charge(*scheduler.ShareOf(attempt), 100, now);
  };
  for (int i = 0; i < 3; ++i) REQUIRE(charge(1, 50) == 0);
  REQUIRE(charge(1, 50) == 1);
  REQUIRE_FALSE(charge(1, 50).has_value());
  REQUIRE(charge(2, 50) == 0);
  REQUIRE(charge(1, 52) == 0);
}

TEST_CASE("a quiet attempt does not queue behind all the streams of a flood") {
  constexpr int kStreams = 16;
  Scheduler scheduler(1);
  const auto flood = scheduler.ShareOf(1);
  std::atomic<int> turns = 0;
  std::atomic<bool> done = false;
  std::vector<std::jthread> threads(kStreams);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      while (!done) {
        scheduler.Run(*flood, [&] {
          turns = turns + 1;
          std::this_thread::sleep_for(std::chrono::milliseconds(2));
        });
      }
    });
  }
  while (turns < 2 * kStreams) std::this_thread::yield();
  int fewest = kStreams;
  for (int i = 0; i < 5; ++i) {
    const int before = turns;
    scheduler.Run(*scheduler.ShareOf(2), [&] { fewest = std::min(fewest, turns - before); });
  }
  done = true;
  REQUIRE(fewest <= 1);
}

TEST_CASE("when all places are taken, the attempt with the most streams gives one up") {
  OpenStreams streams;
  std::vector<size_t> ended;
  const auto open = [&](size_t number, uint64_t attempt, double now) {
    streams.Heard(streams.Add([&, number](const char*) { ended.push_back(number); }, now), attempt,
                  now);
  };
  open(0, 7, 0);
  for (size_t i = 1; i < OpenStreams::kMaxStreams; ++i)
    open(i, 8, 1 + 1e-3 * static_cast<double>(i));
  REQUIRE(ended.empty());
  open(5000, 9, 3);
  open(5001, 0, 3);
  REQUIRE(ended == std::vector<size_t>{1, 2});

  streams.EndStuck(3.1 + OpenStreams::kHelloWithin);
  streams.EndStuck(0.1 + OpenStreams::kLongestSilence);
  REQUIRE(ended == std::vector<size_t>{1, 2, 5001, 0});
}

}  // namespace
}  // namespace gradwatch::testing
