// The floating-point formats, as bit patterns. Counts and extremes are taken on the bits, where
// the order of magnitudes is the order of integers: that is exact, sees NaN, and is untouched by
// flush-to-zero modes and by conversions that lose infinities.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/host_device.h"
#include "kernels/tensor_view.h"

namespace gradwatch {

// For exponents from -1022 to 1023.
GW_HOST_DEVICE double PowerOfTwo(int exponent) {
  return Reinterpret<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// An 8-bit element is handled as the high byte of 16 bits.
template <DType kType, class StoredType, int kExponentBits>
struct Format {
  using Stored = StoredType;
  using Bits = std::conditional_t<sizeof(Stored) == 1, uint16_t, Stored>;
  using Signed = std::make_signed_t<Bits>;
  using Float = std::conditional_t<sizeof(Stored) == 8, double, float>;  // What sums are kept in.

  static constexpr DType kDType = kType;
  static constexpr int kMantissaBits = 8 * sizeof(Bits) - 1 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  static constexpr Bits kMagnitude = kSign - 1;
  static constexpr bool kHasInfinity = kType != DType::kFloat8E4M3;
  // The smallest magnitude that is not finite: infinity, or the one NaN of E4M3.
  static constexpr Bits kNonFinite =
      kHasInfinity ? ((Bits{1} << kExponentBits) - 1) << kMantissaBits : 0x7F00;

  GW_HOST_DEVICE static Bits Widen(Stored stored) {
    return static_cast<Bits>(Bits{stored} << (8 * (sizeof(Bits) - sizeof(Stored))));
  }

  // The power of two of a magnitude's leading bit; subnormals share the smallest normal one.
  GW_HOST_DEVICE static int Exponent(Bits magnitude) {
    return Greater(static_cast<int>(magnitude >> kMantissaBits), 1) - kBias;
  }

  // Exact, for finite bits.
  GW_HOST_DEVICE static double Value(Bits bits) {
    if constexpr (sizeof(Bits) == 8) {
      return Reinterpret<double>(bits);
    } else {
      constexpr uint32_t kOne = uint32_t{1} << kMantissaBits;
      const Bits magnitude = bits & kMagnitude;
      const uint32_t digits = magnitude < kOne ? magnitude : (magnitude & (kOne - 1)) | kOne;
      const double value = digits * PowerOfTwo(Exponent(magnitude) - kMantissaBits);
      return (bits & kSign) != 0 ? -value : value;
    }
  }

  // The smallest magnitude that is at least `value`, which is not negative.
  GW_HOST_DEVICE static Bits MagnitudeAtLeast(double value) {
    if constexpr (sizeof(Bits) == 8) {
      return Reinterpret<Bits>(value);
    } else {
      const int leading = static_cast<int>(Reinterpret<uint64_t>(value) >> 52) - 1023;
      if (leading > kBias + 1) return kNonFinite;
      const int exponent = Greater(leading, 1 - kBias);
      const auto digits = static_cast<uint64_t>(ceil(value * PowerOfTwo(kMantissaBits - exponent)));
      const uint64_t binades = static_cast<uint64_t>(exponent - (1 - kBias)) << kMantissaBits;
      return static_cast<Bits>(Lesser<uint64_t>(binades + digits, kNonFinite));
    }
  }
};

using Float32 = Format<DType::kFloat32, uint32_t, 8>;
using BFloat16 = Format<DType::kBFloat16, uint16_t, 8>;
using Float16 = Format<DType::kFloat16, uint16_t, 5>;
using Float64 = Format<DType::kFloat64, uint64_t, 11>;
using Float8E4M3 = Format<DType::kFloat8E4M3, uint8_t, 4>;
using Float8E5M2 = Format<DType::kFloat8E5M2, uint8_t, 5>;

// Calls `visit` with a value of the Format that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
GW_HOST_DEVICE auto WithFormat(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kFloat64:
      return visit(Float64{});
    case DType::kFloat8E4M3:
      return visit(Float8E4M3{});
    case DType::kFloat8E5M2:
      return visit(Float8E5M2{});
    default:
      return visit(Float32{});
  }
}

// The largest magnitude that rounds to zero in a format: half of its smallest subnormal.
GW_HOST_DEVICE double UnderflowLimit(DType narrow) {
  return narrow == DType::kFloat8E4M3 ? 0x1p-10 : narrow == DType::kFloat8E5M2 ? 0x1p-17 : 0x1p-25;
}

inline double LargestFinite(DType dtype) {
  return WithFormat(
      dtype, []<class F>(F) { return F::Value(F::kNonFinite - F::Widen(typename F::Stored{1})); });
}

}  // namespace gradwatch
