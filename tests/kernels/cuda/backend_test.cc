// The back end's host code, against streams that run late.
#include <cmath>
#include <thread>

#include "kernels/cpu/summarize.h"
#include "kernels/cuda/inbox.h"
#include "kernels/cuda/writers.h"
#include "tests/kernels/cuda/trainer.h"

namespace gradwatch::testing {
namespace {

TEST_CASE("a steady step is two launches for any number of gradients, and one copy") {
  const int tensors = GENERATE(1, 150);
  Trainer trainer;
  cudaStream_t stream = NewStream();
  std::vector<Task> gradients(1);
  for (int i = 0; i < tensors; ++i) gradients.push_back(trainer.Make(3, stream));
  for (int step = 0; step < 3; ++step) {
    TakeCounts();
    for (int i = 0; i <= step; ++i) trainer.Observe(trainer.Make(1, stream, Role::kNone), stream);
    const CallCounts transient = TakeCounts();
    gradients[0] = trainer.Make(5, stream, Role::kLoss);  // At a new address each time.
    trainer.EndStep(gradients, stream);
    if (step == 0) continue;
    REQUIRE(transient == CallCounts{.launches = step + 1});
    // The gradients and the ballot; then one more seals the frame after the vote.
    REQUIRE(TakeCounts() == CallCounts{.launches = 2 + 1, .copies_to_host = 1});
  }
  REQUIRE(trainer.Collect().empty());
  Run(stream);
  const std::vector<Frame> frames = trainer.Collect();
  REQUIRE(frames.size() == 3);
  REQUIRE(frames[2].header.tally[kSquaredNorm] == 36 * tensors);
  REQUIRE(frames[2].header.tally[kLossSum] == 5);
  REQUIRE(frames[2].rows.size() == 3U + 1 + tensors);
  REQUIRE(TakeCounts() == CallCounts{});
}

TEST_CASE("gradients may move at every step, while the device is many steps behind", "[slow]") {
  Trainer trainer;
  cudaStream_t stream = NewStream();
  std::vector<Task> gradients(cuda::SummarizeLaunch::kCarried + 1, trainer.Make(0, stream));
  const auto step = [&](float value) {
    gradients.back() = trainer.Make(value, stream);
    trainer.EndStep(gradients, stream);
  };
  constexpr int kSteps = cuda::Staging::kSlots + 10;
  for (int i = 0; i < kSteps; ++i) step(static_cast<float>(i));
  Run(stream);
  const std::vector<Frame> frames = trainer.Collect();
  REQUIRE(frames.size() == kSteps);
  for (int i = 0; i < kSteps; ++i) REQUIRE(Means(frames[i]).back() == i);

  TakeCounts();
  step(1);
  REQUIRE(TakeCounts() == CallCounts{.launches = 3, .copies_to_host = 1, .other_copies = 1});
}

TEST_CASE("updates take a launch for every 32 weights, or for each two of the largest") {
  Trainer trainer;
  const auto launches = [&](size_t weights, int64_t count) {
    const std::vector<UpdateReading> readings(weights, {.count = count});
    TakeCounts();
    REQUIRE_OK(trainer.backend()->MeasureUpdates(readings, 0, nullptr));
    return TakeCounts();
  };
  gradwatch_double_set_pace(Pace::kCountOnly);
  const CallCounts small = launches(65, 1000);
  const CallCounts large = launches(5, int64_t{1} << 33);
  gradwatch_double_set_pace(Pace::kLate);
  REQUIRE(small == CallCounts{.launches = 3});
  REQUIRE(large == CallCounts{.launches = 3});
}

TEST_CASE("a bucket of transient tensors is one launch, which waits for nothing") {
  const uint32_t tensors = GENERATE(uint32_t{cuda::SummarizeLaunch::kCarried}, 60U);
  Trainer trainer;
  cudaStream_t stream = NewStream();
  std::vector<Task> bucket;
  std::vector<double> expected;
  for (uint32_t row = 0; row < tensors; ++row) {
    bucket.push_back(trainer.Make(static_cast<float>(row), stream));
    bucket.back().row = row;
    expected.push_back(row);
  }
  TakeCounts();
  REQUIRE_OK(trainer.backend()->Observe(bucket, 1, stream));
  const int copies = tensors > cuda::SummarizeLaunch::kCarried ? 1 : 0;
  REQUIRE(TakeCounts() == CallCounts{.launches = 1, .other_copies = copies});
  REQUIRE_OK(trainer.backend()->Publish(0, tensors, trainer.tally, {}, stream));
  Run(stream);
  REQUIRE(Means(trainer.Collect().at(0)) == expected);
}

TEST_CASE("a list that is longer than the table takes several launches", "[slow]") {
  Trainer trainer;
  cudaStream_t stream = NewStream();
  std::vector<Task> gradients;
  std::vector<double> expected;
  for (int i = 0; i < 5000; ++i) {
    gradients.push_back(trainer.Make(static_cast<float>(i), stream));
    expected.push_back(i);
  }
  gradients.front() = trainer.Make(NAN, stream);
  TakeCounts();
  trainer.EndStep(gradients, stream, {gradients.begin(), gradients.begin() + 300});
  REQUIRE(TakeCounts().allocations == 0);
  Run(stream);
  expected.insert(expected.end(), expected.begin(), expected.begin() + 300);
  REQUIRE(Means(trainer.Collect().at(0)) == expected);
}

TEST_CASE("rows from the host join the vote without a wait, and can be read back") {
  Trainer trainer;
  cudaStream_t stream = NewStream();
  std::vector<Row> rows(
      300, {{.count = 1, .mean = 2, .min = 2, .max = 2}, {.weight = 1, .use = Role::kGradient}});
  TakeCounts();
  REQUIRE_OK(trainer.backend()->Write(rows, 0, stream));
  rows.assign(300, {});
  REQUIRE_OK(trainer.backend()->Vote({}, 300, trainer.tally, 1, stream));
  REQUIRE(TakeCounts().syncs == 0);
  REQUIRE_OK(trainer.backend()->Read(rows, 0, stream));
  REQUIRE(rows.back().summary.mean == 2);
  REQUIRE(trainer.tally[kSquaredNorm] == 4 * 300);
}

TEST_CASE("more streams than lanes take turns, and the vote waits for them all") {
  Trainer trainer;
  cudaStream_t main = NewStream();
  std::vector<double> expected;
  TakeCounts();
  for (size_t i = 0; i < cuda::Writers::kLanes + 3; ++i) {
    cudaStream_t side = NewStream();
    trainer.Observe(trainer.Make(static_cast<float>(i), side), side);
    expected.push_back(static_cast<double>(i));
  }
  trainer.EndStep({}, main);
  REQUIRE(TakeCounts().allocations == 0);
  Run(main);
  REQUIRE(Means(trainer.Collect().at(0)) == expected);
}

TEST_CASE("cudaStreamPerThread is another stream in each thread") {
  Trainer trainer;
  for (const float value : {1.0F, 2.0F}) {
    std::thread([&] {
      trainer.Observe(trainer.Make(value, cudaStreamPerThread), cudaStreamPerThread);
    }).join();
    trainer.EndStep({trainer.Make(10 * value, cudaStreamPerThread)}, cudaStreamPerThread);
  }
  Run(cudaStreamPerThread);
  const std::vector<Frame> frames = trainer.Collect();
  REQUIRE(Means(frames.at(0)) == std::vector<double>{1, 10});
  REQUIRE(Means(frames.at(1)) == std::vector<double>{2, 20});
}

TEST_CASE("the vote waits for other streams, and they wait for the last frame to leave") {
  Trainer trainer;
  cudaStream_t main = NewStream();
  cudaStream_t side = NewStream();
  for (const float value : {1.0F, 2.0F}) {
    trainer.Observe(trainer.Make(value, side), side);
    trainer.EndStep({trainer.Make(10 * value, main)}, main);
  }
  Run(GENERATE(true, false) ? side : main);
  Run(main);
  const std::vector<Frame> frames = trainer.Collect();
  REQUIRE(frames.size() == 2);
  REQUIRE(Means(frames[0]) == std::vector<double>{1, 10});
  REQUIRE(Means(frames[1]) == std::vector<double>{2, 20});
}

TEST_CASE("the scale, the flag and the progress are the device's, in stream order") {
  Trainer trainer;
  cudaStream_t stream = NewStream();
  Enqueue(stream, [&] { trainer.scale = 8; });
  Task scaled = trainer.Make(16, stream);
  scaled.reading.scale.device = &trainer.scale;
  trainer.Observe(scaled, stream);
  REQUIRE(trainer.backend()->progress() == 0);
  Run(stream);
  REQUIRE(trainer.backend()->progress() == 7);

  trainer.EndStep({}, stream, {trainer.Make(5, stream, Role::kNone)});
  trainer.EndStep({trainer.Make(NAN, stream)}, stream, {trainer.Make(6, stream, Role::kNone)});
  Run(stream);
  const std::vector<Frame> frames = trainer.Collect();
  REQUIRE(frames[0].header.loss_scale == 8);
  REQUIRE(Means(frames[0]) == std::vector<double>{2, 0});
  REQUIRE(frames[1].header.tally[kBadGradient] == 1);
  REQUIRE(frames[1].rows[1].summary.mean == 6);
  REQUIRE(trainer.backend()->progress() == 0);
}

TEST_CASE("a histogram of exponents equals the CPU's") {
  std::vector<float> values(100'000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(1.5F, int(i % 300) - 160);
  const Reading reading{TensorView::Contiguous(values.data(), DType::kFloat32, 100'000),
                        {.host = 8}};
  Trainer trainer;
  cudaStream_t stream = NewStream();
  for (int step = 0; step < 2; ++step) {
    REQUIRE_OK(trainer.backend()->CountExponents(reading, 0, stream));
    REQUIRE_OK(trainer.backend()->Publish(step, kHistogramRows, trainer.tally, {}, stream));
  }
  Run(stream);
  const Histogram got = HistogramIn(trainer.Collect().at(1).rows.data());
  REQUIRE(got == cpu::CountExponents(reading));
  REQUIRE(got[-3 - kLowestExponent] == 333);
}

TEST_CASE("frames that nobody collects are lost, and leave a gap", "[slow]") {
  Trainer trainer;
  cudaStream_t stream = NewStream();
  for (size_t i = 0; i < cuda::Inbox::kMaxFrames + 5; ++i) trainer.EndStep({}, stream);
  Run(stream);
  REQUIRE(trainer.Collect().size() == cuda::Inbox::kMaxFrames);
  trainer.EndStep({}, stream);
  Run(stream);
  REQUIRE(trainer.Collect().at(0).header.sequence == cuda::Inbox::kMaxFrames + 5);
}

TEST_CASE("large frames wrap around the pinned buffer and never overlap") {
  cuda::Arena arena;
  cuda::Inbox inbox;
  REQUIRE_OK(inbox.Allocate(arena));
  cudaStream_t stream = NewStream();
  constexpr uint32_t kRows = kMaxRows * 3 / 10;
  std::vector<std::byte> memory(FrameBytes(kRows));
  auto* const header = reinterpret_cast<FrameHeader*>(memory.data());
  std::vector<uint64_t> collected;
  for (uint64_t sequence = 0; sequence < 9; ++sequence) {
    Enqueue(stream, [=] {
      *header = {.sequence = sequence, .rows = kRows};
      reinterpret_cast<Row*>(header + 1)[kRows - 1].summary.count = static_cast<int64_t>(sequence);
    });
    REQUIRE_OK(inbox.Fetch(header, kRows, stream));
    Run(stream);
    if (Frame frame; sequence >= 3 && inbox.Collect(frame)) {
      REQUIRE(uint64_t(frame.rows.back().summary.count) == frame.header.sequence);
      collected.push_back(frame.header.sequence);
    }
  }
  REQUIRE(collected == std::vector<uint64_t>{0, 1, 2, 4, 5, 6});
}

}  // namespace
}  // namespace gradwatch::testing
