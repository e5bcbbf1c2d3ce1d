// How each format sits in vectors. Included once for each Highway target.
#if defined(GRADWATCH_KERNELS_CPU_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADWATCH_KERNELS_CPU_LANES_INL_H_
#undef GRADWATCH_KERNELS_CPU_LANES_INL_H_
#else
#define GRADWATCH_KERNELS_CPU_LANES_INL_H_
#endif

#include <algorithm>
#include <cstring>
#include <numeric>

#include "hwy/highway.h"
#include "kernels/chunk.h"
#include "kernels/cpu/weights.h"

HWY_BEFORE_NAMESPACE();
namespace gradwatch::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Keeps the compiler from regrouping a sum. AVX2 has too few registers for all the running totals,
// and one that is in memory must be updated only once for each pair of vectors.
template <class V>
HWY_INLINE V Apart(V value) {
#if HWY_TARGET == HWY_AVX2
  asm("" : "+x"(value.raw));
#endif
  return value;
}

template <class F>
struct Lanes {
  using Stored = typename F::Stored;
  using Bits = typename F::Bits;
  using Float = typename F::Float;
  using DBits = hn::ScalableTag<Bits>;
  using DStored = hn::Rebind<Stored, DBits>;
  using DSigned = hn::RebindToSigned<DBits>;
  using DFloat = hn::Repartition<Float, DBits>;
  using DWord = hn::Repartition<uint32_t, DBits>;
  using VBits = hn::Vec<DBits>;
  using VSigned = hn::Vec<DSigned>;
  using VFloat = hn::Vec<DFloat>;
  using VWord = hn::Vec<DWord>;

  static constexpr uint32_t kCount = hn::MaxLanes(DBits());
  // E4M3 becomes a float by way of fp16, whose bias is larger by 8.
  static constexpr Float kFloatUnit = F::kDType == DType::kFloat8E4M3 ? 256 : 1;

  static HWY_INLINE VBits Load(const Stored* data) { return Widen(hn::LoadU(DStored(), data)); }

  // Loads from `index` on. Lanes from `count` on are `fill`, and their memory is not touched.
  static HWY_INLINE VBits LoadAt(const Stored* data, int64_t index, int64_t count, VBits fill) {
    if (HWY_LIKELY(index + kCount <= count)) return Load(data + index);
    if (index >= count) return fill;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    const auto part = hn::MaskedLoad(hn::FirstN(DStored(), count - index), DStored(), data + index);
#else
    Stored padded[kCount] = {};
    std::memcpy(padded, data + index, (count - index) * sizeof(Stored));
    const auto part = hn::LoadU(DStored(), padded);
#endif
    return hn::IfThenElse(hn::FirstN(DBits(), count - index), Widen(part), fill);
  }

  static HWY_INLINE VBits Widen(hn::Vec<DStored> stored) {
    if constexpr (sizeof(Stored) == 1) {
      return hn::ShiftLeft<8>(hn::PromoteTo(DBits(), stored));
    } else {
      return stored;
    }
  }

  // The lanes before this one, which may lie outside the vector.
  static HWY_INLINE hn::Mask<DBits> Before(int64_t lane) {
    return hn::FirstN(DBits(), std::clamp<int64_t>(lane, 0, kCount));
  }

  // Signed, because x86 before AVX-512 has no unsigned comparison.
  static HWY_INLINE VSigned Magnitude(VBits bits) {
    return hn::BitCast(DSigned(), hn::And(bits, hn::Set(DBits(), F::kMagnitude)));
  }

  static HWY_INLINE VSigned Splat(Bits bits) {
    return hn::Set(DSigned(), static_cast<typename F::Signed>(bits));
  }

  // The values of all lanes, in units of kFloatUnit and in no particular order: in `a` and, for
  // 16-bit lanes, in `b`. Only finite lanes are right: several targets convert an fp16 infinity to
  // a finite number.
  static constexpr bool kTwoFloats = sizeof(Bits) == 2;
  static HWY_INLINE void ToFloats(VBits bits, VFloat& a, VFloat& b) {
    if constexpr (!kTwoFloats) {
      a = b = hn::BitCast(DFloat(), bits);
    } else if constexpr (F::kDType == DType::kBFloat16) {
      const VWord pairs = hn::BitCast(DWord(), bits);
      a = hn::BitCast(DFloat(), hn::ShiftLeft<16>(pairs));
      b = hn::BitCast(DFloat(), hn::And(pairs, hn::Set(DWord(), 0xFFFF0000)));
    } else {
      if constexpr (F::kDType == DType::kFloat8E4M3) {
        const VBits halved = hn::BitCast(DBits(), hn::ShiftRight<1>(Magnitude(bits)));
        bits = hn::Or(halved, hn::And(bits, hn::Set(DBits(), F::kSign)));
      }
      const hn::Half<DBits> half;
      const hn::Rebind<hwy::float16_t, DFloat> fp16;
      a = hn::PromoteTo(DFloat(), hn::BitCast(fp16, hn::LowerHalf(half, bits)));
      b = hn::PromoteTo(DFloat(), hn::BitCast(fp16, hn::UpperHalf(half, bits)));
    }
  }
};

// Sums fingerprint terms, each times its weight.
template <class F>
class LaneTerms {
  using L = Lanes<F>;
  using DWord = typename L::DWord;
  using VWord = typename L::VWord;
  using DInt = hn::RebindToSigned<DWord>;

 public:
  // Written out, here and below, since GCC compiles an implicit constructor for the wrong target.
  HWY_INLINE LaneTerms()
      : sum_(hn::Zero(DInt())), other_sum_(sum_), high_(hn::Zero(typename L::DSigned())) {}

  HWY_INLINE void Add(typename L::VBits bits, const Weights& weights, int64_t first) {
    if constexpr (sizeof(typename F::Bits) == 2) {
      const typename L::DSigned ds;
      const auto terms = hn::BitCast(ds, bits);
      sum_ = hn::ReorderWidenMulAccumulate(DInt(), terms, hn::LoadU(ds, weights.low + first), sum_,
                                           other_sum_);
      high_ = hn::Add(high_, hn::Mul(terms, hn::LoadU(ds, weights.high + first)));
    } else {
      const VWord words = hn::BitCast(DWord(), bits);
      const VWord terms = hn::Xor(words, hn::ShiftRight<16>(words));
      sum_ = hn::Add(sum_, hn::BitCast(DInt(), hn::Mul(terms, ForEachWord(weights.whole + first))));
    }
  }

  HWY_INLINE void Add(const LaneTerms& other) {
    sum_ = hn::Add(sum_, Apart(hn::Add(other.sum_, other.other_sum_)));
    if constexpr (sizeof(typename F::Bits) == 2) high_ = hn::Add(high_, Apart(other.high_));
  }

  // May be scaled and added to others, and then reduced.
  HWY_INLINE VWord Words() const {
    const VWord sum = hn::BitCast(DWord(), sum_);
    if constexpr (sizeof(typename F::Bits) > 2) return sum;
    const VWord pairs = hn::BitCast(DWord(), high_);
    const VWord high = hn::ShiftLeft<16>(hn::Add(pairs, hn::ShiftRight<16>(pairs)));
    return hn::Add(hn::Add(sum, hn::BitCast(DWord(), other_sum_)), high);
  }

  static HWY_INLINE uint32_t Reduce(VWord words) {
    if constexpr (sizeof(typename F::Bits) == 8) {
      words = hn::OddEven(hn::Mul(words, hn::Set(DWord(), fingerprint::kUpperHalf)), words);
    }
    // The sum must wrap. GCC's SumOfLanes for AVX-512 adds signed integers, which may not.
    uint32_t lanes[hn::MaxLanes(DWord())];
    hn::StoreU(words, DWord(), lanes);
    return std::accumulate(lanes, lanes + hn::Lanes(DWord()), uint32_t{0});
  }

 private:
  static HWY_INLINE VWord ForEachWord(const uint32_t* weights) {
    const auto each = hn::LoadU(hn::Rebind<uint32_t, typename L::DBits>(), weights);
    if constexpr (sizeof(typename F::Bits) == 8) {
      return hn::DupEven(hn::BitCast(DWord(), hn::PromoteTo(typename L::DBits(), each)));
    } else {
      return each;
    }
  }

  hn::Vec<DInt> sum_;
  // For 16-bit lanes only: the products that a target does not put in `sum_`, and those with the
  // weights' high halves, of which 16 bits are enough.
  hn::Vec<DInt> other_sum_;
  typename L::VSigned high_;
};

// Counts the lanes for which masks were true.
template <class D>
class LaneCounter {
 public:
  HWY_INLINE LaneCounter() : lanes_(hn::Zero(D())) {}

  HWY_INLINE void Add(hn::Mask<D> mask) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    // A mask register is counted by the scalar units, which have nothing else to do.
    total_ += hn::CountTrue(D(), mask);
#else
    lanes_ = hn::Sub(lanes_, hn::VecFromMask(D(), mask));
#endif
  }

  HWY_INLINE void Add(hn::Mask<D> a, hn::Mask<D> b) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    Add(a);
    Add(b);
#else
    lanes_ = hn::Sub(lanes_, Apart(hn::Add(hn::VecFromMask(D(), a), hn::VecFromMask(D(), b))));
#endif
  }

  HWY_INLINE uint32_t total() const {
    const hn::RebindToUnsigned<D> du;
    return total_ + hn::GetLane(hn::SumOfLanes(du, hn::BitCast(du, lanes_)));
  }

 private:
  hn::Vec<D> lanes_;
  size_t total_ = 0;
};

template <class F>
class LaneExtremes {
  using L = Lanes<F>;

 public:
  HWY_INLINE LaneExtremes()
      : signed_max_(L::Splat(F::kSign)),
        unsigned_max_(hn::Zero(typename L::DBits())),
        abs_min_(L::Splat(F::kMagnitude)) {}

  HWY_INLINE void Add(typename L::VBits bits) {
    signed_max_ = hn::Max(signed_max_, hn::BitCast(typename L::DSigned(), bits));
    unsigned_max_ = hn::Max(unsigned_max_, bits);
    abs_min_ = hn::Min(abs_min_, L::Magnitude(bits));
  }

  HWY_INLINE void Add(typename L::VBits a, typename L::VBits b) {
    const typename L::DSigned ds;
    signed_max_ = hn::Max(signed_max_, Apart(hn::Max(hn::BitCast(ds, a), hn::BitCast(ds, b))));
    unsigned_max_ = hn::Max(unsigned_max_, Apart(hn::Max(a, b)));
    abs_min_ = hn::Min(abs_min_, Apart(hn::Min(L::Magnitude(a), L::Magnitude(b))));
  }

  HWY_INLINE void AddWhere(hn::Mask<typename L::DSigned> mask, typename L::VBits bits) {
    const auto as_signed = hn::BitCast(typename L::DSigned(), bits);
    signed_max_ = hn::IfThenElse(mask, hn::Max(signed_max_, as_signed), signed_max_);
    unsigned_max_ = hn::Max(unsigned_max_,
                            hn::BitCast(typename L::DBits(), hn::IfThenElseZero(mask, as_signed)));
    abs_min_ = hn::IfThenElse(mask, hn::Min(abs_min_, L::Magnitude(bits)), abs_min_);
  }

  // Whether a zero was added since the last call.
  HWY_INLINE bool TakeZero() {
    const typename L::DSigned ds;
    const auto is_zero = hn::Eq(abs_min_, hn::Zero(ds));
    if (hn::AllFalse(ds, is_zero)) return false;
    abs_min_ = L::Splat(F::kMagnitude);
    return true;
  }

  HWY_INLINE Extremes<F> Reduce() const {
    const typename L::DSigned ds;
    return {hn::GetLane(hn::MaxOfLanes(ds, signed_max_)),
            hn::GetLane(hn::MaxOfLanes(typename L::DBits(), unsigned_max_)),
            static_cast<typename F::Bits>(hn::GetLane(hn::MinOfLanes(ds, abs_min_)))};
  }

 private:
  typename L::VSigned signed_max_;
  typename L::VBits unsigned_max_;
  typename L::VSigned abs_min_;
};

// fp32 sums drift with their length, most of all on constant data. So this many pairs of vectors
// are summed on their own, and then those sums: no sum has more than 256 terms. Shorter runs cost
// up to a tenth of the time.
template <class F>
inline constexpr int64_t kPairsPerRun = Lanes<F>::kTwoFloats ? 64 : 128;

template <class F>
struct LaneSums {
  using D = typename Lanes<F>::DFloat;
  using V = hn::Vec<D>;

  V deviation;
  V squared;
  V absolute;

  HWY_INLINE LaneSums() : deviation(hn::Zero(D())), squared(deviation), absolute(deviation) {}

  // Adds two vectors at once, which halves the chain of dependent additions.
  HWY_INLINE void Add(V a, V b, V magnitudes) {
    deviation = hn::Add(deviation, hn::Add(a, b));
    squared = hn::Add(squared, hn::MulAdd(a, a, hn::Mul(b, b)));
    absolute = hn::Add(absolute, magnitudes);
  }
  HWY_INLINE void Add(const LaneSums& other) {
    deviation = hn::Add(deviation, other.deviation);
    squared = hn::Add(squared, other.squared);
    absolute = hn::Add(absolute, other.absolute);
  }
  HWY_INLINE Sums<F> Reduce(typename F::Float unit) const {
    return {hn::GetLane(hn::SumOfLanes(D(), deviation)) * unit,
            hn::GetLane(hn::SumOfLanes(D(), squared)) * unit * unit,
            hn::GetLane(hn::SumOfLanes(D(), absolute)) * unit};
  }
};

}  // namespace gradwatch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
