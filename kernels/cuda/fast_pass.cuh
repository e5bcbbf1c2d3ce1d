// One thread's part of the loop that reads every element. An H100's memory delivers a 16-bit
// element for about every 17 instructions that it can issue, so the instructions are counted:
// benchmarks/cuda_instructions.py reads them from the compiled code.
#pragma once

#include <cstdint>

#include "kernels/chunk.h"
#include "kernels/cuda/elements.cuh"

namespace gradwatch::cuda {

template <class F>
__device__ __forceinline__ Extremes<F> Widest(const Extremes<F>& a, const Extremes<F>& b) {
  return {Greater(a.signed_max, b.signed_max), Greater(a.unsigned_max, b.unsigned_max),
          Lesser(a.abs_min, b.abs_min)};
}

template <class F>
__device__ __forceinline__ Extremes<F> ExtremesOf(typename F::Bits bits) {
  return {static_cast<typename F::Signed>(bits), bits,
          static_cast<typename F::Bits>(bits & F::kMagnitude)};
}

template <class F>
__device__ __forceinline__ Sums<F> Plus(const Sums<F>& a, const Sums<F>& b) {
  return {a.deviation + b.deviation, a.squared + b.squared, a.absolute + b.absolute};
}

template <class F>
class FastPass {
  using Bits = typename F::Bits;
  using Float = typename F::Float;

 public:
  __device__ explicit FastPass(Thresholds<F> thresholds) : thresholds_(thresholds) {}

  __device__ __forceinline__ void AddElement(Bits bits, uint32_t weight) {
    const Bits magnitude = bits & F::kMagnitude;
    const Float value = ToFloat<F>(bits);
    scan_.extremes = Widest(scan_.extremes, ExtremesOf<F>(bits));
    scan_.zeros += magnitude == 0;
    scan_.near_zero += magnitude < thresholds_.near_zero;
    scan_.unrepresentable += magnitude < thresholds_.representable;
    scan_.fingerprint += fingerprint::Term(bits) * weight;
    // A strided chunk comes here whole, so its sums are kept short too.
    run_ = Plus<F>(run_, {value, value * value, std::fabs(value)});
    if (++run_length_ % 16 == 0) {
      scan_.sums = Plus(scan_.sums, run_);
      run_ = {};
    }
  }

  __device__ __forceinline__ void AddVector(const uint4& vector, uint32_t weight) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    if constexpr (sizeof(Bits) == 8) {
      Elements<F>::Unpack(vector, 0, weight,
                          [&](Bits bits, uint32_t, uint32_t own) { AddElement(bits, own); });
    } else if constexpr (sizeof(typename F::Stored) == 1) {
      uint32_t pairs[8];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[2 * i] = __byte_perm(words[i], 0, 0x1404);
        pairs[2 * i + 1] = __byte_perm(words[i], 0, 0x3424);
      }
      AddWords(pairs, weight);
    } else {
      AddWords(words, weight);
    }
  }

  __device__ __forceinline__ Scan<F> Finish() const {
    Scan<F> scan = scan_;
    scan.sums = Plus(scan.sums, run_);
    if constexpr (sizeof(Bits) <= 4) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto at = [&](uint32_t word) { return static_cast<Bits>(word >> 16 * lane); };
        scan.extremes = Widest<F>(scan.extremes, {static_cast<typename F::Signed>(at(signed_max_)),
                                                  at(unsigned_max_), at(abs_min_)});
        scan.zeros += words_ - at(nonzero_);
        scan.near_zero += words_ - at(not_near_zero_);
        scan.unrepresentable += words_ - at(representable_);
      }
    }
    return scan;
  }

 private:
  // A word holds one 32-bit element or two 16-bit ones, and the DPX instructions treat both alike.
  static constexpr int kLanes = sizeof(Bits) == 2 ? 2 : 1;
  static constexpr uint32_t kOnes = kLanes == 2 ? 0x00010001 : 1;
  static constexpr uint32_t kMagnitudes = static_cast<uint32_t>(F::kMagnitude) * kOnes;

  // 1 in each lane whose magnitude is at least `threshold`, which is at least 1.
  __device__ __forceinline__ static uint32_t AtLeast(uint32_t magnitudes, Bits threshold) {
    const uint32_t offset = static_cast<Bits>(1 - threshold) * kOnes;
    if constexpr (kLanes == 2) return __viaddmin_s16x2_relu(magnitudes, offset, kOnes);
    return __viaddmin_s32_relu(magnitudes, offset, kOnes);
  }

  __device__ __forceinline__ void Compare(uint32_t a, uint32_t b) {
    const uint32_t size_a = a & kMagnitudes;
    const uint32_t size_b = b & kMagnitudes;
    if constexpr (kLanes == 2) {
      signed_max_ = __vimax3_s16x2(signed_max_, a, b);
      unsigned_max_ = __vimax3_u16x2(unsigned_max_, a, b);
      abs_min_ = __vimin3_u16x2(abs_min_, size_a, size_b);
    } else {
      signed_max_ = __vimax3_s32(signed_max_, a, b);
      unsigned_max_ = __vimax3_u32(unsigned_max_, a, b);
      abs_min_ = __vimin3_u32(abs_min_, size_a, size_b);
    }
    nonzero_ += AtLeast(size_a, 1) + AtLeast(size_b, 1);
    not_near_zero_ +=
        AtLeast(size_a, thresholds_.near_zero) + AtLeast(size_b, thresholds_.near_zero);
    representable_ +=
        AtLeast(size_a, thresholds_.representable) + AtLeast(size_b, thresholds_.representable);
  }

  template <int kWords>
  __device__ __forceinline__ void AddWords(const uint32_t (&words)[kWords], uint32_t weight) {
    words_ += kWords;
#pragma unroll
    for (int i = 0; i < kWords; i += 2) Compare(words[i], words[i + 1]);

    // Horner's rule from the last word down; and sums of this vector alone, to keep them short.
    constexpr uint32_t kWordWeight = fingerprint::Power(kLanes);
    uint32_t terms = 0;
    Sums<F> sums;
#pragma unroll
    for (int i = kWords - 1; i >= 0; --i) {
      terms *= kWordWeight;
      if constexpr (kLanes == 2) {
        terms = __dp2a_lo(static_cast<int>(words[i]), static_cast<int>(1 | fingerprint::kBase << 8),
                          static_cast<int>(terms));
      } else {
        terms += fingerprint::Term(words[i]);
      }
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const Float value = ValueOf(words[i], lane);
        const Sums<F> own = {value, value * value, std::fabs(value)};
        sums = i == kWords - 1 && lane == 0 ? own : Plus(sums, own);
      }
    }
    scan_.fingerprint += terms * weight;
    scan_.sums = Plus(scan_.sums, sums);
  }

  __device__ __forceinline__ static Float ValueOf(uint32_t word, int lane) {
    if constexpr (F::kDType == DType::kBFloat16) {
      return Reinterpret<float>(lane == 0 ? word << 16 : word & 0xFFFF0000);
    } else if constexpr (F::kDType == DType::kFloat16 || F::kDType == DType::kFloat8E5M2) {
      const __half2 pair =
          __half2_raw{static_cast<uint16_t>(word), static_cast<uint16_t>(word >> 16)};
      return lane == 0 ? __low2float(pair) : __high2float(pair);
    } else {
      return ToFloat<F>(static_cast<Bits>(word >> 16 * lane));
    }
  }

  const Thresholds<F> thresholds_;
  Scan<F> scan_;
  Sums<F> run_;
  uint32_t run_length_ = 0;

  // Of whole vectors, lane by lane.
  uint32_t words_ = 0;
  uint32_t signed_max_ = static_cast<uint32_t>(F::kSign) * kOnes;
  uint32_t unsigned_max_ = 0;
  uint32_t abs_min_ = kMagnitudes;
  uint32_t nonzero_ = 0;
  uint32_t not_near_zero_ = 0;
  uint32_t representable_ = 0;
};

}  // namespace gradwatch::cuda
