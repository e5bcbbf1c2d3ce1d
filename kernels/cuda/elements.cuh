// How a block's threads share out the elements of a chunk.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/launches.h"
#include "kernels/format.h"

namespace gradwatch::cuda {

// The value of a finite element, or of any other as some non-finite or arbitrary number.
template <class F>
__device__ __forceinline__ typename F::Float ToFloat(typename F::Bits bits) {
  if constexpr (sizeof(bits) > 2) {
    return Reinterpret<typename F::Float>(bits);
  } else if constexpr (F::kDType == DType::kBFloat16) {
    return Reinterpret<float>(uint32_t{bits} << 16);
  } else if constexpr (F::kDType == DType::kFloat8E4M3) {
    // By way of fp16, whose bias is larger by 8.
    const auto half = static_cast<uint16_t>((bits & F::kSign) | (bits & F::kMagnitude) >> 1);
    return 256 * __half2float(__ushort_as_half(half));
  } else {
    return __half2float(__ushort_as_half(bits));
  }
}

template <class F>
class Elements {
  using Stored = typename F::Stored;

 public:
  static constexpr uint32_t kPerVector = sizeof(uint4) / sizeof(Stored);

  __device__ Elements(const TensorView& view, int64_t start, uint32_t count)
      : view_(view), start_(start), count_(count) {}

  // Gives each thread its share, as calls of on_vector(uint4, index, weight) for 16 aligned bytes
  // and on_element(bits, index, weight) for the rest. The index counts from the chunk's start, and
  // the weight is fingerprint::Power(index). kInFlight loads are issued before the first is used.
  template <uint32_t kInFlight, class OnVector, class OnElement>
  __device__ __forceinline__ void Visit(OnVector on_vector, OnElement on_element) const {
    uint32_t head = count_;
    uint32_t vectors = 0;
    if (view_.contiguous()) {
      const Stored* const data = static_cast<const Stored*>(view_.data) + start_;
      const auto past_boundary = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data) % 16);
      head = Lesser<uint32_t>((16 - past_boundary) % 16 / sizeof(Stored), count_);
      vectors = (count_ - head) / kPerVector;
      if (vectors > 0) {
        VisitVectors<kInFlight>(reinterpret_cast<const uint4*>(data + head), head, vectors,
                                on_vector);
      }
    }
    // The elements before the vectors and after them; or all, if the tensor is strided.
    const uint32_t skipped = vectors * kPerVector;
    if (threadIdx.x >= count_ - skipped) return;
    constexpr uint32_t kStride = fingerprint::Power(kThreads);
    const uint32_t skip = fingerprint::Power(skipped);
    uint32_t weight = fingerprint::Power(threadIdx.x);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count_ - skipped; i += kThreads, weight *= kStride) {
      const uint32_t index = i < head ? i : i + skipped;
      const Stored* const data = static_cast<const Stored*>(view_.data);
      on_element(F::Widen(data[view_.OffsetOf(start_ + index)]), index,
                 i < head ? weight : weight * skip);
    }
  }

  // The same, with every element on its own.
  template <class OnElement>
  __device__ __forceinline__ void VisitEach(OnElement on_element) const {
    Visit<2>([&](const uint4& vector, uint32_t index,
                 uint32_t weight) { Unpack(vector, index, weight, on_element); },
             on_element);
  }

  template <class OnElement>
  __device__ __forceinline__ static void Unpack(const uint4& vector, uint32_t index,
                                                uint32_t weight, OnElement on_element) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (uint32_t i = 0; i < kPerVector; ++i, weight *= fingerprint::kBase) {
      const uint32_t byte = i * sizeof(Stored);
      Stored stored = static_cast<Stored>(words[byte / 4] >> byte % 4 * 8);
      if constexpr (sizeof(Stored) == 8) stored |= Stored{words[byte / 4 + 1]} << 32;
      on_element(F::Widen(stored), index + i, weight);
    }
  }

 private:
  template <uint32_t kInFlight, class OnVector>
  __device__ __forceinline__ static void VisitVectors(const uint4* data, uint32_t head,
                                                      uint32_t vectors, OnVector on_vector) {
    constexpr uint32_t kStride = fingerprint::Power(kThreads * kPerVector);
    uint32_t weight = fingerprint::Power(head + threadIdx.x * kPerVector);
    uint32_t i = threadIdx.x;
#pragma unroll 1
    for (; i + (kInFlight - 1) * kThreads < vectors; i += kInFlight * kThreads) {
      uint4 loaded[kInFlight];
#pragma unroll
      for (uint32_t k = 0; k < kInFlight; ++k) loaded[k] = __ldg(data + i + k * kThreads);
#pragma unroll
      for (uint32_t k = 0; k < kInFlight; ++k, weight *= kStride) {
        on_vector(loaded[k], head + (i + k * kThreads) * kPerVector, weight);
      }
    }
#pragma unroll 1
    for (; i < vectors; i += kThreads, weight *= kStride) {
      on_vector(__ldg(data + i), head + i * kPerVector, weight);
    }
  }

  const TensorView& view_;
  const int64_t start_;
  const uint32_t count_;
};

}  // namespace gradwatch::cuda
