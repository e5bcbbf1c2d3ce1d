// A known-answer check of a device: the CUDA kernels against the CPU's, on tensors that take every
// path through them.
#include <cmath>
#include <map>
#include <mutex>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/summarize.h"
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"

namespace gradwatch::cuda {
namespace {

constexpr int64_t kRegionBytes = 2 * kChunkBytes + 200;

// Three regions: any bits at all, values near one, and ordinary values with some zeros. The last
// two patterns are finite in every format.
std::vector<uint8_t> KnownBytes() {
  std::vector<uint8_t> bytes(3 * kRegionBytes);
  std::minstd_rand random;
  for (int64_t i = 0; i < kRegionBytes; ++i) {
    bytes[i] = random() >> 8;
    bytes[kRegionBytes + i] = i % 2 == 1 ? 0x3C : 0x3C + (random() >> 8 & 1);
    bytes[2 * kRegionBytes + i] = i / 8 % 50 == 0 ? 0 : random() >> 8 & 0xBF;
  }
  return bytes;
}

std::vector<Reading> KnownReadings(const uint8_t* bytes) {
  std::vector<Reading> readings;
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64,
                            DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    const int size = SizeOf(dtype);
    for (int region = 0; region < 3; ++region) {
      const uint8_t* const data = bytes + region * kRegionBytes + size;
      const int64_t count = (region == 2 ? kRegionBytes - size : 1000) / size;
      readings.push_back({TensorView::Contiguous(data, dtype, count), {.host = 4}});
    }
    const int64_t sizes[] = {7, 33};
    const int64_t strides[] = {1, 9};
    readings.push_back({*TensorView::Strided(bytes, dtype, sizes, strides)});
  }
  return readings;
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

absl::Status Check(int device) {
  const DeviceScope scope(device);
  GW_RETURN_IF_ERROR(scope.status());
  const std::vector<uint8_t> bytes = KnownBytes();
  Arena arena;
  uint8_t* on_device = nullptr;
  GW_RETURN_IF_ERROR(arena.OnDevice(on_device, bytes.size(), bytes.data()));
  const auto got = Summarize(device, KnownReadings(on_device), cudaStreamPerThread);
  if (!got.ok()) return got.status();
  const std::vector<Summary> expected = cpu::Summarize(KnownReadings(bytes.data()));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!Agree((*got)[i], expected[i])) {
      return absl::InternalError(absl::StrCat("the CUDA kernels failed their self-check on device ",
                                              device, " (case ", i, ")"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SelfCheck(int device) {
  static std::mutex mutex;
  static auto* const results = new std::map<int, absl::Status>;
  const std::lock_guard lock(mutex);
  if (!results->contains(device)) results->emplace(device, Check(device));
  return results->at(device);
}

}  // namespace gradwatch::cuda
