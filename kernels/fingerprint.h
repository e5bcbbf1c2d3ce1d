// The fingerprint of a tensor is the sum over its elements, modulo 2^32, of Term(bits) * kBase^i,
// where i is the element's row-major index. Being a sum, it comes out the same for every vector
// width, thread count and device; being a polynomial, a piece can be moved to another offset.
// It is part of the wire format: changing it makes ranks of different releases disagree.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace gradwatch::fingerprint {

// 5 mod 8, which gives the longest period (2^30) that a base can have. It fits a signed byte, so
// one multiply-add instruction weighs a pair of 16-bit elements, on x86 and on NVIDIA alike.
inline constexpr uint32_t kBase = 117;
// Weighs the upper half of a 64-bit element. Odd, so that no bit is lost.
inline constexpr uint32_t kUpperHalf = 0x85EBCA6B;

GW_HOST_DEVICE constexpr uint32_t Power(uint64_t exponent) {
  // kBase^(2^14) is 1 + kStep, and kStep^2 is 0, so its powers are linear. Chunks start at
  // multiples of 2^14, and skip the loop.
  constexpr uint32_t kStep = [] {
    uint32_t square = kBase;
    for (int i = 0; i < 14; ++i) square *= square;
    return square - 1;
  }();
  static_assert(kStep * kStep == 0);
  uint32_t result = 1 + static_cast<uint32_t>(exponent >> 14) * kStep;
  uint32_t square = kBase;
  for (uint32_t rest = exponent & ((1U << 14) - 1); rest != 0; rest >>= 1) {
    if ((rest & 1) != 0) result *= square;
    square *= square;
  }
  return result;
}

GW_HOST_DEVICE constexpr uint32_t InversePower(uint64_t exponent) { return Power(0 - exponent); }

// The top bit of a word only reaches the top bit of a product, so two flipped signs would cancel.
// Folding the upper half into the lower one prevents that. An 8-bit element is the high byte of a
// 16-bit one.
GW_HOST_DEVICE constexpr uint32_t Term(uint16_t bits) { return static_cast<int16_t>(bits); }
GW_HOST_DEVICE constexpr uint32_t Term(uint32_t bits) { return bits ^ (bits >> 16); }
GW_HOST_DEVICE constexpr uint32_t Term(uint64_t bits) {
  return Term(static_cast<uint32_t>(bits)) + kUpperHalf * Term(static_cast<uint32_t>(bits >> 32));
}

}  // namespace gradwatch::fingerprint
