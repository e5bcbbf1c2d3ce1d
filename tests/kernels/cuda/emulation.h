// Lets the host's compiler build the CUDA kernels. A block's threads run on the host, so the
// sanitizers see a read past a tensor or a missing barrier.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "kernels/cuda/launches.h"
#include "tests/kernels/cuda/grid.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__

inline void __threadfence() {}  // With one block at a time, there is nothing to order.
inline void __threadfence_system() {}

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::atomic_ref(*address).fetch_add(value);
}

inline uint4 __ldg(const uint4* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16 != 0) std::abort();  // As a GPU would.
  return *address;
}

inline uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t{y} << 32 | x) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  }
  return result;
}

inline int __dp2a_lo(int a, int b, int c) {
  return static_cast<int>(static_cast<uint32_t>(c) + int16_t(a) * int8_t(b) +
                          int16_t(a >> 16) * int8_t(b >> 8));
}

inline int __dp4a(int a, int b, int c) {
  for (int shift = 0; shift < 32; shift += 8) c += int8_t(a >> shift) * int8_t(b >> shift);
  return c;
}

// PTX's prmt with the selector 0xFDB9, whose nibbles each name a byte and ask for its sign.
inline int TopBitsOf(uint32_t a, uint32_t b) {
  const uint32_t signs = __byte_perm(a, b, 0xFDB9) >> 7 & 0x01010101;
  return static_cast<int>(signs * 0xFF);
}

template <class Lane, class Operation>
uint32_t InLanes(uint32_t a, uint32_t b, uint32_t c, Operation operation) {
  const auto at = [&](int shift) {
    return static_cast<uint16_t>(operation(Lane(a >> shift), Lane(b >> shift), Lane(c >> shift)));
  };
  return at(0) | uint32_t{at(16)} << 16;
}

inline constexpr auto kMax3 = [](auto a, auto b, auto c) { return std::max({a, b, c}); };
inline constexpr auto kMin3 = [](auto a, auto b, auto c) { return std::min({a, b, c}); };
inline constexpr auto kAddMinRelu = []<class T>(T a, T b, T c) {
  return std::max(std::min(static_cast<T>(int64_t{a} + b), c), T{0});
};

inline int __viaddmin_s32_relu(int a, int b, int c) { return kAddMinRelu(a, b, c); }
inline uint32_t __vimax3_s16x2(uint32_t a, uint32_t b, uint32_t c) {
  return InLanes<int16_t>(a, b, c, kMax3);
}
inline uint32_t __vimax3_u16x2(uint32_t a, uint32_t b, uint32_t c) {
  return InLanes<uint16_t>(a, b, c, kMax3);
}
inline uint32_t __vimin3_u16x2(uint32_t a, uint32_t b, uint32_t c) {
  return InLanes<uint16_t>(a, b, c, kMin3);
}
inline uint32_t __viaddmin_s16x2_relu(uint32_t a, uint32_t b, uint32_t c) {
  return InLanes<int16_t>(a, b, c, kAddMinRelu);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace gradwatch::testing {

// Defined by the runtime's double, which runs the grid when the stream gets there.
cudaError_t EnqueueKernel(const cudaLaunchConfig_t& config, bool reads_tensors,
                          std::function<void()> thread);

}  // namespace gradwatch::testing

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  constexpr bool kReadsTensors = std::is_same_v<Arguments, gradwatch::cuda::SummarizeLaunch> ||
                                 std::is_same_v<Arguments, gradwatch::cuda::HistogramLaunch> ||
                                 std::is_same_v<Arguments, gradwatch::cuda::UpdateLaunch>;
  return gradwatch::testing::EnqueueKernel(*config, kReadsTensors,
                                           [kernel, arguments] { kernel(arguments); });
}
