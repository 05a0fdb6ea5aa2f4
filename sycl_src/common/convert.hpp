// Conversions between float and the narrow types, as bits. None imports a library function.
#pragma once

#include "abi.hpp"
#include "common/pack.hpp"

namespace xpunorm {

XPUNORM_INLINE uint32_t bits_of(float x) { return sycl::bit_cast<uint32_t>(x); }
XPUNORM_INLINE float float_of(uint32_t bits) { return sycl::bit_cast<float>(bits); }

// Magnitudes order as their bits do, with NaN above all, so an integer maximum keeps a NaN.
XPUNORM_INLINE uint32_t magnitude_bits(float x) { return bits_of(x) & 0x7fffffff; }

// Reads a scalar argument, whose bits the host has packed in the kernel's own type.
template <class Real>
XPUNORM_INLINE Real real_of(uint64_t bits) {
  if constexpr (sizeof(Real) == 8) {
    return sycl::bit_cast<Real>(bits);
  } else {
    return float_of(uint32_t(bits));
  }
}

XPUNORM_INLINE float widen_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
XPUNORM_INLINE uint32_t narrow_float16(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

// Rounds to the nearest float16, ties to even. Where a conversion would be optimised away, the adder rounds
// instead: a float has 13 bits more, so adding 2^13 times the magnitude's power of two pushes those out.
XPUNORM_INLINE float round_float16(float x) {
  if constexpr (kKeepsRoundTrips) return widen_float16(narrow_float16(x));
  constexpr uint32_t kLowestPower = (127 - 14) << 23, kHighestPower = (127 + 16) << 23,
                     kInfinity = 0xff << 23;
  constexpr float kLargest = 65504;
  const float large =
      float_of(smaller(larger(bits_of(x) & kInfinity, kLowestPower), kHighestPower) + (13 << 23));
  const float rounded = (float_of(magnitude_bits(x)) + large) - large;
  return float_of((rounded > kLargest ? kInfinity : bits_of(rounded)) | (bits_of(x) & 0x80000000));
}

// Returns the value that `x` would have after a store as `type` and a load.
template <class Real, int N>
XPUNORM_INLINE Pack<Real, N> round_to(Type type, const Pack<Real, N>& x) {
  if (type == Type::float16) return generate<N>([&](int i) { return Real(round_float16(x[i])); });
  if (type == Type::bfloat16) {
    return generate<N>([&](int i) { return Real(float_of(pack_bfloat16(0, x[i]))); });
  }
  if (type == Type::float32) return generate<N>([&](int i) { return Real(float(x[i])); });
  return x;
}

XPUNORM_INLINE bool is_quantised(Type type) { return type >= Type::float8_e4m3fn; }

XPUNORM_INLINE float largest_value(Type type) {
  return type == Type::int8            ? kLargest_int8
         : type == Type::float8_e4m3fn ? kLargest_float8_e4m3fn
                                       : kLargest_float8_e5m2;
}

// Converts to float8. Adding 2^23 units in the last place makes the adder round to nearest even, and leaves
// the count of those units in the low bits. The result saturates, and NaN stays NaN.
XPUNORM_INLINE uint32_t narrow_float8(Type type, float x) {
  const int mantissa = type == Type::float8_e4m3fn ? 3 : 2;
  const uint32_t lowest_exponent = (type == Type::float8_e4m3fn ? 127 - 6 : 127 - 14) << 23;
  const uint32_t magnitude = smaller(magnitude_bits(x), bits_of(largest_value(type)));
  const uint32_t exponent = larger(magnitude & 0x7f800000, lowest_exponent);
  const uint32_t units = bits_of(float_of(magnitude) + float_of(exponent + ((23 - mantissa) << 23))) & 0xff;
  const uint32_t code = units + ((exponent - lowest_exponent) >> (23 - mantissa));
  return (x == x ? code : 0x7f) | (bits_of(x) >> 24 & 0x80);
}

// Converts to int8, by the same addition as `narrow_float8` with a unit of one. NaN becomes 0.
XPUNORM_INLINE uint32_t narrow_int8(float x) {
  const float clamped = x == x ? larger(smaller(x, kLargest_int8), -128.0f) : 0.0f;
  return bits_of(clamped + 0x1.8p23f) & 0xff;
}

}  // namespace xpunorm
