// A known-answer check of a device: whole steps on it against the same on the CPU, with tensors
// that take every path through the kernels.
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <mutex>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/walk.h"
#include "kernels/histogram.h"

namespace gradwatch::cuda {
namespace {

enum Region { kAnyBits, kNearOne, kTiny, kOrdinary, kRegions };

constexpr DType kFormats[] = {DType::kFloat32, DType::kBFloat16,   DType::kFloat16,
                              DType::kFloat64, DType::kFloat8E4M3, DType::kFloat8E5M2};
constexpr int64_t kRegionBytes = 3 * kTileSlots * kSlotBytes + 208;

// All but the first region are finite in every format. The tiny values are subnormal in most.
std::vector<uint8_t> KnownBytes() {
  std::vector<uint8_t> bytes(kRegions * kRegionBytes);
  std::minstd_rand random;
  for (int64_t i = 0; i < kRegionBytes; ++i) {
    const uint8_t any = random() >> 8;
    bytes[kAnyBits * kRegionBytes + i] = any;
    bytes[kNearOne * kRegionBytes + i] = i % 2 == 1 ? 0x3C : 0x3C + (any & 1);
    bytes[kTiny * kRegionBytes + i] = i % 2 == 1 ? any & 0x80 : (any & 0x3F) + 1;
    bytes[kOrdinary * kRegionBytes + i] = i / 8 % 50 == 0 ? 0 : any & 0xBF;
  }
  return bytes;
}

// With `bad`, some of the gradients are not finite.
std::vector<Task> KnownTasks(const uint8_t* bytes, bool bad) {
  std::vector<Task> tasks;
  const auto add = [&](const Reading& reading, Role::Use use) {
    const Role role{.weight = 0.5, .check_weight = 3, .use = use};
    tasks.push_back({reading, role, static_cast<uint32_t>(tasks.size())});
  };
  if (bad) {
    add({TensorView::Contiguous(bytes, DType::kFloat16, 1000)}, Role::kSuspect);
    add({TensorView::Contiguous(bytes, DType::kFloat16, 2000)}, Role::kGradient);
    add({TensorView::Contiguous(bytes, DType::kFloat32, 100)}, Role::kNone);
    return tasks;
  }
  for (const DType dtype : kFormats) {
    const int size = SizeOf(dtype);
    for (int region = 0; region < kRegions; ++region) {
      const uint8_t* const data = bytes + region * kRegionBytes + size;
      const int64_t count = (region == kOrdinary ? kRegionBytes - size : 1000) / size;
      add({TensorView::Contiguous(data, dtype, count), {.host = 4}},
          region == kOrdinary ? Role::kGradient : Role::kNone);
    }
    for (const int64_t row : {9, 48}) {  // Read by element, and by vector.
      const int64_t sizes[] = {row - 2, 33};
      const int64_t strides[] = {1, row};
      add({.view = *TensorView::Strided(bytes, dtype, sizes, strides), .any_order = row > 9},
          Role::kNone);
    }
  }
  add({TensorView::Contiguous(bytes + kNearOne * kRegionBytes, DType::kFloat32, 1)}, Role::kLoss);
  add(tasks.front().reading, Role::kNone);
  return tasks;
}

// The first task is transient, the last is read only if the step is bad, and the rest at the vote.
absl::Status EnqueueStep(Backend& backend, std::span<const Task> tasks, double* ballot,
                         Stream stream) {
  const uint32_t rows = tasks.size();
  GW_RETURN_IF_ERROR(backend.Observe(tasks.first(1), 1, stream));
  GW_RETURN_IF_ERROR(backend.Vote(tasks.subspan(1, rows - 2), rows - 1, ballot, 2, stream));
  GW_RETURN_IF_ERROR(backend.CountExponents(tasks.front().reading, rows, stream));
  GW_RETURN_IF_ERROR(backend.ObserveIfNonFinite(tasks.last(1), ballot, stream));
  return backend.Publish(7, rows + kHistogramRows, ballot, {.host = 4}, stream);
}

bool Agree(Summary got, const Summary& expected) {
  const bool close = std::fabs(got.mean - expected.mean) <= 2e-5 * expected.abs_mean &&
                     std::fabs(got.abs_mean - expected.abs_mean) <= 2e-5 * expected.abs_mean &&
                     std::fabs(got.std - expected.std) <= 2e-3 * expected.std;
  got.mean = expected.mean;
  got.abs_mean = expected.abs_mean;
  got.std = expected.std;
  return close && got == expected;
}

// Empty if there is no difference.
std::string FirstDifference(const Frame& got, const Frame& expected) {
  const FrameHeader& header = expected.header;
  if (got.header.sequence != header.sequence || got.header.ticket != header.ticket ||
      got.header.loss_scale != header.loss_scale || got.rows.size() != expected.rows.size()) {
    return "the step's header";
  }
  const size_t tasks = expected.rows.size() - kHistogramRows;
  for (size_t row = 0; row < tasks - (SawNonFinite(header.tally) ? 0 : 1); ++row) {
    if (!Agree(got.rows[row].summary, expected.rows[row].summary)) {
      return absl::StrCat("tensor ", row);
    }
  }
  for (int entry = 0; entry < kVoteSize; ++entry) {
    const double allowed = entry == kSquaredNorm ? 1e-4 * header.tally[entry] : 0;
    if (!(std::fabs(got.header.tally[entry] - header.tally[entry]) <= allowed)) return "the vote";
  }
  return HistogramIn(&got.rows[tasks]) == HistogramIn(&expected.rows[tasks]) ? "" : "the histogram";
}

// A step with the update of one weight in each format.
absl::Status EnqueueUpdates(Backend& backend, const uint8_t* bytes, double* ballot, Stream stream) {
  const uint8_t* const any = bytes + kOrdinary * kRegionBytes;
  const uint8_t* const positive = bytes + kNearOne * kRegionBytes;
  std::vector<UpdateReading> readings;
  for (const DType dtype : kFormats) {
    readings.push_back({.data = {positive, any, any + 8, positive},
                        .dtypes = {DType::kFloat32, dtype, dtype, dtype},
                        .count = (kRegionBytes - 8) / 8,
                        .beta1 = 0.9,
                        .beta2 = 0.99,
                        .epsilon = 1e-3,
                        .rate = {.host = 0.5},
                        .steps = {.host = 3}});
  }
  GW_RETURN_IF_ERROR(backend.MeasureUpdates(readings, 0, stream));
  GW_RETURN_IF_ERROR(backend.Vote({}, readings.size(), ballot, 2, stream));
  return backend.Publish(7, readings.size(), ballot, {}, stream);
}

bool UpdatesAgree(const Row& got, const Row& expected) {
  const auto close = [&](double UpdateSums::*sum) {
    const double right = UpdateIn(expected).*sum;
    return std::fabs(UpdateIn(got).*sum - right) <= 1e-4 * right;
  };
  return close(&UpdateSums::update) && close(&UpdateSums::change) && close(&UpdateSums::surprise) &&
         close(&UpdateSums::weight);
}

absl::Status Failure(int device, const std::string& wrong) {
  return absl::InternalError(absl::StrCat("the CUDA kernels failed their self-check on device ",
                                          device, " (", wrong, ")"));
}

absl::Status Check(int device) {
  const DeviceScope scope(device);
  GW_RETURN_IF_ERROR(scope.status());
  const std::vector<uint8_t> bytes = KnownBytes();
  Arena arena;
  uint8_t* on_device = nullptr;
  double* ballot = nullptr;
  GW_RETURN_IF_ERROR(arena.OnDevice(on_device, bytes.size(), bytes.data()));
  GW_RETURN_IF_ERROR(arena.OnDevice(ballot, kVoteSize));
  const absl::StatusOr<std::unique_ptr<Backend>> checked = MakeBackend(device);
  GW_RETURN_IF_ERROR(checked.status());
  const std::unique_ptr<Backend> trusted = cpu::MakeBackend(1);
  std::array<double, kVoteSize> trusted_ballot{};

  Frame got;
  Frame expected;
  const auto collect = [&] {
    GW_CUDA(cudaStreamSynchronize(cudaStreamPerThread));
    got = expected = {};
    (*checked)->Collect(got);
    trusted->Collect(expected);
    return absl::OkStatus();
  };
  for (const bool bad : {false, true}) {
    GW_RETURN_IF_ERROR(
        EnqueueStep(**checked, KnownTasks(on_device, bad), ballot, cudaStreamPerThread));
    GW_RETURN_IF_ERROR(
        EnqueueStep(*trusted, KnownTasks(bytes.data(), bad), trusted_ballot.data(), nullptr));
    GW_RETURN_IF_ERROR(collect());
    if (const std::string wrong = FirstDifference(got, expected); !wrong.empty()) {
      return Failure(device, wrong);
    }
  }
  GW_RETURN_IF_ERROR(EnqueueUpdates(**checked, on_device, ballot, cudaStreamPerThread));
  GW_RETURN_IF_ERROR(EnqueueUpdates(*trusted, bytes.data(), trusted_ballot.data(), nullptr));
  GW_RETURN_IF_ERROR(collect());
  return std::ranges::equal(got.rows, expected.rows, UpdatesAgree)
             ? absl::OkStatus()
             : Failure(device, "an optimizer's update");
}

}  // namespace

absl::Status SelfCheck(int device) {
  static std::mutex mutex;
  static auto* const results = new std::map<int, absl::Status>;
  const std::lock_guard lock(mutex);
  const auto known = results->find(device);
  // Memory that was full may have been freed since.
  if (known != results->end() && !absl::IsResourceExhausted(known->second)) return known->second;
  return (*results)[device] = Check(device);
}

}  // namespace gradwatch::cuda
