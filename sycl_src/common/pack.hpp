// A few values in registers, with elementwise arithmetic.
#pragma once

#include <type_traits>

#include "common/target.hpp"

namespace xpunorm {

template <class T, int N>
struct Pack {
  T values[N];
  XPUNORM_INLINE T& operator[](int i) { return values[i]; }
  XPUNORM_INLINE const T& operator[](int i) const { return values[i]; }
};

// Calls body(0) ... body(N - 1), unrolled, so that arrays indexed in it stay in registers.
template <int N, class Body>
XPUNORM_INLINE void repeat(Body body) {
  XPUNORM_UNROLL
  for (int i = 0; i < N; ++i) [[clang::always_inline]]
    body(i);
}

// Does what `repeat` does, with no loop for a compiler to unroll. DPC++ unrolls no large body, and for SPIR-V
// leaves unrolling to the driver, by when a variable index has sent the matrices to memory.
template <int N, class Body>
XPUNORM_INLINE void repeat_inline(Body body) {
  if constexpr (N > 0) {
    repeat_inline<N - 1>(body);
    [[clang::always_inline]] body(N - 1);
  }
}

template <int N, class Make>
XPUNORM_INLINE auto generate(Make make) {
  Pack<decltype(make(0)), N> result;
  XPUNORM_UNROLL
  for (int i = 0; i < N; ++i) [[clang::always_inline]]
    result[i] = make(i);
  return result;
}

#define XPUNORM_ELEMENTWISE(op)                                                           \
  template <class T, int N>                                                               \
  XPUNORM_INLINE Pack<T, N> operator op(const Pack<T, N>& a, const Pack<T, N>& b) {       \
    return generate<N>([&](int i) { return a[i] op b[i]; });                              \
  }                                                                                       \
  template <class T, int N>                                                               \
  XPUNORM_INLINE Pack<T, N> operator op(const Pack<T, N>& a, std::type_identity_t<T> b) { \
    return generate<N>([&](int i) { return a[i] op b; });                                 \
  }
XPUNORM_ELEMENTWISE(+)
XPUNORM_ELEMENTWISE(-)
XPUNORM_ELEMENTWISE(*)
#undef XPUNORM_ELEMENTWISE

// Computes a * b + c with one rounding. The compiler fuses nothing across the operators above, which keeps
// every rounding where the source shows it.
template <class T, int N>
XPUNORM_INLINE Pack<T, N> multiply_add(const Pack<T, N>& a, const Pack<T, N>& b, const Pack<T, N>& c) {
  return generate<N>([&](int i) { return a[i] * b[i] + c[i]; });
}

template <int N, class T>
XPUNORM_INLINE Pack<T, N> filled(T value) {
  return generate<N>([&](int) { return value; });
}

template <class T, int N>
XPUNORM_INLINE T sum(const Pack<T, N>& a) {
  T total = a[0];
  repeat<N - 1>([&](int i) { total = total + a[i + 1]; });
  return total;
}

template <class T, int N>
XPUNORM_INLINE T dot(const Pack<T, N>& a, const Pack<T, N>& b) {
  T total = a[0] * b[0];
  repeat<N - 1>([&](int i) { total = a[i + 1] * b[i + 1] + total; });
  return total;
}

template <class T>
XPUNORM_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
XPUNORM_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

XPUNORM_INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

}  // namespace xpunorm
