// The loop that reads every element of every tensor. Included once for each Highway target.
#if defined(GRADWATCH_KERNELS_CPU_FAST_PASS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADWATCH_KERNELS_CPU_FAST_PASS_INL_H_
#undef GRADWATCH_KERNELS_CPU_FAST_PASS_INL_H_
#else
#define GRADWATCH_KERNELS_CPU_FAST_PASS_INL_H_
#endif

#include <algorithm>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace gradwatch::cpu::HWY_NAMESPACE {

// The hardware prefetcher stops at each 4 KiB page, and a loop this heavy has too few loads in
// flight to hide that by itself. Two pages ahead measured faster than one, and no slower than four.
inline constexpr uintptr_t kPrefetchBytes = 8192;
inline constexpr uintptr_t kCacheLine = 64;

// With the 16 registers of x86 before AVX-512, one loop would keep half its accumulators on the
// stack. There, two loops go over each run in turn, the second from the L1 cache.
inline constexpr bool kOneLoop = !HWY_ARCH_X86 || HWY_TARGET <= HWY_AVX3;

HWY_INLINE void Prefetch(const void* data, uintptr_t bytes_ahead) {
  // An integer, since the address may lie past the tensor.
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(data) + bytes_ahead;
  hwy::Prefetch(reinterpret_cast<const char*>(ahead));  // NOLINT(performance-no-int-to-ptr)
}

// The extremes, and the counts below thresholds.
template <class F, bool kCountUnderflow>
struct Comparisons {
  using L = Lanes<F>;

  HWY_INLINE explicit Comparisons(Thresholds<F> thresholds)
      : near_zero_limit(L::Splat(thresholds.near_zero)),
        representable_limit(L::Splat(thresholds.representable)) {}

  HWY_INLINE void Add(typename L::VBits bits) {
    extremes.Add(bits);
    Count(bits);
  }

  HWY_INLINE void Count(typename L::VBits bits) {
    near_zero.Add(hn::Lt(L::Magnitude(bits), near_zero_limit));
    if constexpr (kCountUnderflow) {
      unrepresentable.Add(hn::Lt(L::Magnitude(bits), representable_limit));
    }
  }

  typename L::VSigned near_zero_limit;
  typename L::VSigned representable_limit;
  LaneExtremes<F> extremes;
  LaneCounter<typename L::DSigned> near_zero;
  LaneCounter<typename L::DSigned> unrepresentable;
};

// The sums and the fingerprint of a run.
template <class F, bool kDotProduct>
struct Arithmetic {
  using L = Lanes<F>;

  HWY_INLINE explicit Arithmetic(typename L::VWord terms_so_far) : terms(terms_so_far) {}

  HWY_INLINE void Add(typename L::VBits a, typename L::VBits b) {
    // Horner's rule with the inverse base leaves the last vector at weight 1.
    constexpr uint32_t kBack = fingerprint::InversePower(L::kCount);
    const typename L::DWord dw;
    auto pair = hn::Add(hn::Mul(L::Terms(a), hn::Set(dw, kBack)), L::Terms(b));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
    asm("" : "+v"(pair.raw));  // Or GCC reorders the additions into one long dependent chain.
#endif
    terms = hn::Add(hn::Mul(terms, hn::Set(dw, kBack * kBack)), pair);

    if constexpr (kDotProduct) {
      AddByDotProduct(a, sums);
      AddByDotProduct(b, more_sums);
    } else if constexpr (L::kTwoFloats) {
      AddWidened(a);
      AddWidened(b);
    } else {
      const typename L::DFloat df;
      sums.Add(hn::BitCast(df, a), hn::BitCast(df, b),
               hn::Add(hn::BitCast(df, L::Magnitude(a)), hn::BitCast(df, L::Magnitude(b))));
    }
  }

  HWY_INLINE void AddWidened(typename L::VBits bits) {
    typename L::VFloat low, high;
    L::ToFloats(bits, low, high);
    sums.Add(low, high, hn::Add(hn::Abs(low), hn::Abs(high)));
  }

  // Three instructions in place of ten. Assembly, because Highway's AVX-512 target does not allow
  // the bf16 extension, and a function that did could not be inlined here.
  static HWY_INLINE void AddByDotProduct([[maybe_unused]] typename L::VBits bits,
                                         [[maybe_unused]] LaneSums<F>& to) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    const auto ones = L::Splat(0x3F80);
    const auto magnitude = L::Magnitude(bits);
    asm("vdpbf16ps %2, %1, %0" : "+v"(to.deviation.raw) : "v"(bits.raw), "v"(ones.raw));
    asm("vdpbf16ps %2, %1, %0" : "+v"(to.absolute.raw) : "v"(magnitude.raw), "v"(ones.raw));
    asm("vdpbf16ps %1, %1, %0" : "+v"(to.squared.raw) : "v"(bits.raw));
#endif
  }

  typename L::VWord terms;
  LaneSums<F> sums;
  LaneSums<F> more_sums;  // A dot product takes six cycles, so two chains are needed.
};

template <class F, bool kCountUnderflow, bool kDotProduct>
class FastLoop {
  using L = Lanes<F>;
  using Stored = typename F::Stored;
  using VBits = typename L::VBits;
  static constexpr int64_t kPair = 2 * L::kCount;
  static constexpr uintptr_t kPairBytes = kPair * sizeof(Stored);

 public:
  static HWY_NOINLINE Scan<F> Run(const Stored* data, int64_t count, Thresholds<F> thresholds) {
    FastLoop loop(thresholds);
    const int64_t whole = count / kPair * kPair;
    for (int64_t i = 0; i < whole; i += kPairsPerRun<F> * kPair) {
      loop.AddRun(data + i, std::min(kPairsPerRun<F> * kPair, whole - i));
    }
    if (whole < count) loop.AddTail(data + whole, count - whole);
    return loop.Reduce(count, whole < count ? whole + kPair : whole);
  }

 private:
  HWY_INLINE explicit FastLoop(Thresholds<F> thresholds)
      : comparisons_(thresholds), terms_(hn::Zero(typename L::DWord())) {}

  HWY_INLINE void AddRun(const Stored* data, int64_t count) {
    Arithmetic<F, kDotProduct> arithmetic(terms_);
    if constexpr (kOneLoop) {
      for (const Stored* at = data; at < data + count; at += kPair) {
        for (uintptr_t i = 0; i < kPairBytes; i += kCacheLine) Prefetch(at, kPrefetchBytes + i);
        const VBits a = L::Load(at);
        const VBits b = L::Load(at + L::kCount);
        comparisons_.Add(a);
        comparisons_.Add(b);
        arithmetic.Add(a, b);
      }
      Keep(arithmetic);
    } else {
      Compare(data, count);
      Calculate(data, count);
    }
    // Exact zeros are rare in dense tensors, so they are counted only in runs that have one.
    if (comparisons_.extremes.TakeZero()) {
      for (int64_t i = 0; i < count; i += L::kCount) CountZeros(L::Load(data + i));
    }
  }

  // Each of the two loops prefetches half a run, so that memory is busy during both.
  HWY_NOINLINE void Compare(const Stored* data, int64_t count) {
    auto comparisons = comparisons_;
    for (int64_t i = 0; i < count; i += kPair) {
      Prefetch(data, kPrefetchBytes + i * sizeof(Stored) / 2);
      comparisons.Add(L::Load(data + i));
      comparisons.Add(L::Load(data + i + L::kCount));
    }
    comparisons_ = comparisons;
  }

  HWY_NOINLINE void Calculate(const Stored* data, int64_t count) {
    Arithmetic<F, kDotProduct> arithmetic(terms_);
    for (int64_t i = 0; i < count; i += kPair) {
      Prefetch(data, kPrefetchBytes + (count + i) * sizeof(Stored) / 2);
      arithmetic.Add(L::Load(data + i), L::Load(data + i + L::kCount));
    }
    Keep(arithmetic);
  }

  // Zeros pad the tail; they would spoil only the extremes, which get its first element instead.
  HWY_INLINE void AddTail(const Stored* data, int64_t count) {
    const VBits zero = hn::Zero(typename L::DBits());
    const VBits first = hn::Set(typename L::DBits(), F::Widen(data[0]));
    const VBits pair[] = {L::LoadAt(data, 0, count, zero), L::LoadAt(data, L::kCount, count, zero)};
    for (int64_t i = 0; i < 2; ++i) {
      comparisons_.extremes.Add(L::LoadAt(data, i * L::kCount, count, first));
      comparisons_.Count(pair[i]);
      CountZeros(pair[i]);
    }
    Arithmetic<F, kDotProduct> arithmetic(terms_);
    arithmetic.Add(pair[0], pair[1]);
    Keep(arithmetic);
  }

  HWY_INLINE void CountZeros(VBits bits) { zeros_.Add(hn::Eq(L::Magnitude(bits), L::Splat(0))); }

  HWY_INLINE void Keep(Arithmetic<F, kDotProduct>& run) {
    if constexpr (kDotProduct) run.sums.Add(run.more_sums);
    sums_.Add(run.sums);
    terms_ = run.terms;
  }

  HWY_INLINE Scan<F> Reduce(uint32_t count, uint32_t padded) const {
    constexpr uint32_t kBack = fingerprint::InversePower(L::kCount);
    const uint32_t padding = padded - count;
    Scan<F> scan;
    scan.extremes = comparisons_.extremes.Reduce();
    scan.sums = sums_.Reduce(L::kFloatUnit);
    scan.zeros = zeros_.total() - padding;
    if (scan.zeros > 0) scan.extremes.abs_min = 0;
    scan.near_zero = comparisons_.near_zero.total() - padding;
    scan.unrepresentable =
        kCountUnderflow ? comparisons_.unrepresentable.total() - padding : scan.zeros;
    scan.fingerprint = L::WeighTerms(terms_) * kBack * fingerprint::Power(padded);
    return scan;
  }

  Comparisons<F, kCountUnderflow> comparisons_;
  LaneCounter<typename L::DSigned> zeros_;
  LaneSums<F> sums_;
  typename L::VWord terms_;
};

template <class F>
Scan<F> FastPass(const typename F::Stored* data, int64_t count, Thresholds<F> thresholds) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (F::kDType == DType::kBFloat16) {
    // Only where the instruction has been measured to pay.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
      return FastLoop<F, true, true>::Run(data, count, thresholds);
    }
  }
#endif
  if constexpr (F::kDType == DType::kFloat16) {
    // Nothing that fp16 holds underflows in fp16.
    if (thresholds.representable == 1)
      return FastLoop<F, false, false>::Run(data, count, thresholds);
  }
  return FastLoop<F, true, false>::Run(data, count, thresholds);
}

}  // namespace gradwatch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
