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
#include "kernels/cpu/pieces.h"

HWY_BEFORE_NAMESPACE();
namespace gradwatch::cpu::HWY_NAMESPACE {

inline constexpr int64_t kCacheLine = 64;

HWY_INLINE void Prefetch(const void* data, int64_t bytes_ahead) {
  // An integer, since the address may lie outside the tensor.
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(data) + bytes_ahead;
  hwy::Prefetch(reinterpret_cast<const char*>(ahead));  // NOLINT(performance-no-int-to-ptr)
}

// The sums and the fingerprint of a run.
template <class F, bool kDotProduct>
struct Arithmetic {
  using L = Lanes<F>;

  HWY_INLINE Arithmetic() {}  // NOLINT(modernize-use-equals-default)

  HWY_INLINE void Add(typename L::VBits a, typename L::VBits b, const Weights& weights,
                      int64_t first_weight) {
    LaneTerms<F> pair;
    pair.Add(a, weights, first_weight);
    pair.Add(b, weights, first_weight + L::kCount);
    terms.Add(pair);
    if constexpr (kDotProduct) {
      AddByDotProduct(a, sums);
      AddByDotProduct(b, more_sums);
    } else if constexpr (L::kTwoFloats) {
      AddWidened(a, b);
    } else {
      const typename L::DFloat df;
      sums.Add(hn::BitCast(df, a), hn::BitCast(df, b),
               hn::Add(hn::BitCast(df, L::Magnitude(a)), hn::BitCast(df, L::Magnitude(b))));
    }
  }

  HWY_INLINE void AddWidened(typename L::VBits first, typename L::VBits second) {
    typename L::VFloat a, b, c, d;
    L::ToFloats(first, a, b);
    L::ToFloats(second, c, d);
    sums.deviation = hn::Add(sums.deviation, hn::Add(hn::Add(a, b), hn::Add(c, d)));
    sums.squared =
        hn::Add(sums.squared, hn::MulAdd(a, a, hn::MulAdd(b, b, hn::MulAdd(c, c, hn::Mul(d, d)))));
    sums.absolute = hn::Add(
        sums.absolute, hn::Add(hn::Add(hn::Abs(a), hn::Abs(b)), hn::Add(hn::Abs(c), hn::Abs(d))));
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

  LaneTerms<F> terms;
  LaneSums<F> sums;
  LaneSums<F> more_sums;  // A dot product takes six cycles, so two chains are needed.
};

template <class F, bool kCountUnderflow, bool kDotProduct>
class FastLoop {
  using L = Lanes<F>;
  using Stored = typename F::Stored;
  using VBits = typename L::VBits;
  using DBits = typename L::DBits;
  static constexpr int64_t kPair = 2 * L::kCount;
  static constexpr int64_t kPairBytes = kPair * sizeof(Stored);
  static constexpr int64_t kRun = kPairsPerRun<F> * kPair;

 public:
  static HWY_NOINLINE Scan<F> Run(const Pieces& chunk, Thresholds<F> thresholds) {
    FastLoop loop(thresholds);
    for (const Piece& piece : chunk.list) {
      for (int64_t begin = 0; begin < piece.count; begin += kRun) {
        loop.AddRun(chunk, piece, begin, std::min<int64_t>(begin + kRun, piece.count));
      }
    }
    return loop.Reduce();
  }

 private:
  HWY_INLINE explicit FastLoop(Thresholds<F> thresholds)
      : near_zero_limit_(L::Splat(thresholds.near_zero)),
        representable_limit_(L::Splat(thresholds.representable)),
        terms_(hn::Zero(typename L::DWord())) {}

  HWY_INLINE void AddRun(const Pieces& chunk, const Piece& piece, int64_t begin, int64_t end) {
    const auto* const data = static_cast<const Stored*>(piece.data);
    const Weights& weights = *chunk.weights;
    const int64_t whole = begin + (end - begin) / kPair * kPair;
    Arithmetic<F, kDotProduct> run;
    for (int64_t i = begin; i < whole; i += kPair) {
      PrefetchPair(data + i, chunk.prefetch);
      const VBits a = L::Load(data + i);
      const VBits b = L::Load(data + i + L::kCount);
      extremes_.Add(a, b);
      Count(a, b);
      run.Add(a, b, weights, piece.first_weight + i);
    }
    if (whole < end) AddTail(chunk, piece, whole, run);
    if constexpr (kDotProduct) run.sums.Add(run.more_sums);
    sums_.Add(run.sums);
    terms_ =
        hn::Add(terms_, hn::Mul(run.terms.Words(), hn::Set(typename L::DWord(), piece.factor)));

    // Exact zeros are rare in dense tensors, so they are counted only in runs that have one.
    if (extremes_.TakeZero()) {
      for (int64_t i = begin; i < whole; i += kPair) {
        CountZeros(L::Load(data + i));
        CountZeros(L::Load(data + i + L::kCount));
      }
    }
  }

  // The elements from `whole` on, which are fewer than a pair. A piece that is long enough gives
  // its last pair, of which the lanes that were read before are left out.
  HWY_INLINE void AddTail(const Pieces& chunk, const Piece& piece, int64_t whole,
                          Arithmetic<F, kDotProduct>& run) {
    PrefetchPair(static_cast<const Stored*>(piece.data) + whole, chunk.prefetch);
    const int64_t from = std::max<int64_t>(piece.count - kPair, 0);
    const VBits a = TakeTail(piece, whole, from);
    run.Add(a, TakeTail(piece, whole, from + L::kCount), *chunk.weights, piece.first_weight + from);
  }

  HWY_INLINE VBits TakeTail(const Piece& piece, int64_t whole, int64_t at) {
    const DBits d;
    const auto* const data = static_cast<const Stored*>(piece.data);
    const VBits bits = L::LoadAt(data, at, piece.count, hn::Set(d, F::Widen(data[0])));
    const auto fresh = hn::AndNot(L::Before(whole - at), L::Before(piece.count - at));
    const VBits counted = hn::IfThenElse(fresh, bits, hn::Set(d, F::kMagnitude));
    extremes_.Add(bits);
    Count(counted);
    CountZeros(counted);
    return hn::IfThenElseZero(fresh, bits);
  }

  static HWY_INLINE void PrefetchPair(const Stored* pair, int64_t bytes_ahead) {
    for (int64_t i = 0; i < kPairBytes; i += kCacheLine) Prefetch(pair, bytes_ahead + i);
  }

  HWY_INLINE void Count(VBits bits) {
    near_zero_.Add(hn::Lt(L::Magnitude(bits), near_zero_limit_));
    if constexpr (kCountUnderflow) {
      unrepresentable_.Add(hn::Lt(L::Magnitude(bits), representable_limit_));
    }
  }

  HWY_INLINE void Count(VBits a, VBits b) {
    const auto first = L::Magnitude(a), second = L::Magnitude(b);
    near_zero_.Add(hn::Lt(first, near_zero_limit_), hn::Lt(second, near_zero_limit_));
    if constexpr (kCountUnderflow) {
      unrepresentable_.Add(hn::Lt(first, representable_limit_),
                           hn::Lt(second, representable_limit_));
    }
  }

  HWY_INLINE void CountZeros(VBits bits) { zeros_.Add(hn::Eq(L::Magnitude(bits), L::Splat(0))); }

  HWY_INLINE Scan<F> Reduce() const {
    Scan<F> scan;
    scan.extremes = extremes_.Reduce();
    scan.sums = sums_.Reduce(L::kFloatUnit);
    scan.zeros = zeros_.total();
    if (scan.zeros > 0) scan.extremes.abs_min = 0;
    scan.near_zero = near_zero_.total();
    scan.unrepresentable = kCountUnderflow ? unrepresentable_.total() : scan.zeros;
    scan.fingerprint = LaneTerms<F>::Reduce(terms_);
    return scan;
  }

  typename L::VSigned near_zero_limit_;
  typename L::VSigned representable_limit_;
  LaneExtremes<F> extremes_;
  LaneCounter<typename L::DSigned> zeros_;
  LaneCounter<typename L::DSigned> near_zero_;
  LaneCounter<typename L::DSigned> unrepresentable_;
  LaneSums<F> sums_;
  typename L::VWord terms_;
};

// The fingerprint of the result is the chunk's share of the tensor's.
template <class F>
Scan<F> FastPass(const Pieces& chunk, Thresholds<F> thresholds) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (F::kDType == DType::kBFloat16) {
    // Only where the instruction has been measured to pay.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
      return FastLoop<F, true, true>::Run(chunk, thresholds);
    }
  }
#endif
  if constexpr (F::kDType == DType::kFloat16) {
    // Nothing that fp16 holds underflows in fp16.
    if (thresholds.representable == 1) return FastLoop<F, false, false>::Run(chunk, thresholds);
  }
  return FastLoop<F, true, false>::Run(chunk, thresholds);
}

}  // namespace gradwatch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
