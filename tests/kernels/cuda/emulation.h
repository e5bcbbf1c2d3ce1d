// Lets the host's compiler build the CUDA kernels. Each thread of a block is a thread of the host,
// so the sanitizers see a read past a tensor or a missing barrier. Blocks run one at a time, in a
// shuffled order, so that nothing can rely on theirs.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#undef __shared__
#undef __launch_bounds__
// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __shared__ static
#define __launch_bounds__(...)

extern thread_local uint3 threadIdx;
extern thread_local uint3 blockIdx;

void __syncthreads();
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

inline int __vimax3_s32(int a, int b, int c) { return kMax3(a, b, c); }
inline uint32_t __vimax3_u32(uint32_t a, uint32_t b, uint32_t c) { return kMax3(a, b, c); }
inline uint32_t __vimin3_u32(uint32_t a, uint32_t b, uint32_t c) { return kMin3(a, b, c); }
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
cudaError_t EnqueueKernel(const cudaLaunchConfig_t& config, std::function<void()> thread);

void RunGrid(uint32_t blocks, uint32_t threads, const std::function<void()>& thread);

}  // namespace gradwatch::testing

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  return gradwatch::testing::EnqueueKernel(*config, [kernel, arguments] { kernel(arguments); });
}
