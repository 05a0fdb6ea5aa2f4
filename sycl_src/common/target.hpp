// Everything that differs between SPIR-V and PTX, and the form of a kernel.
#pragma once

#include <cstdint>
#include <sycl/sycl.hpp>

#define XPUNORM_INLINE inline __attribute__((always_inline))
#define XPUNORM_LAMBDA __attribute__((always_inline))
#define XPUNORM_UNROLL _Pragma("unroll")
#define XPUNORM_NO_UNROLL _Pragma("nounroll")

// The sub-group size must come first: in the other order DPC++ silently drops it. An inline function
// is optimised only as part of its kernel, which halves the build time.
#define XPUNORM_KERNEL(name, Args, ...)                                                                 \
  extern "C" __attribute__((always_inline)) SYCL_EXT_ONEAPI_FUNCTION_PROPERTY(                          \
      (sycl::ext::oneapi::experimental::sub_group_size<XPUNORM_SUB_GROUP>))                             \
      SYCL_EXT_ONEAPI_FUNCTION_PROPERTY(                                                                \
          (sycl::ext::oneapi::experimental::nd_range_kernel<1>)) inline void name(xpunorm::Args args) { \
    xpunorm::__VA_ARGS__(args);                                                                         \
  }

#ifndef __NVPTX__
SYCL_EXTERNAL __attribute__((const)) int __spirv_SpecConstant(int id, int fallback);
#endif

namespace xpunorm {

inline constexpr int kSubGroup = XPUNORM_SUB_GROUP;
#ifdef __NVPTX__
inline constexpr bool kKeepsRoundTrips = true;
#else
// Intel's compiler before 2.38 removes a conversion to float16 and back, so the build refuses one.
inline constexpr bool kKeepsRoundTrips = false;
#endif

// Returns a value that the host fixes when it loads the image. Branches on it cost nothing.
template <int Id>
XPUNORM_INLINE int constant() {
#ifdef __NVPTX__
  int value;
  asm("mov.u32 %0, XPUNORM_CONSTANT_%1;" : "=r"(value) : "n"(Id));
  return value;
#else
  return __spirv_SpecConstant(Id, 0);
#endif
}

XPUNORM_INLINE sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
XPUNORM_INLINE sycl::sub_group sub_group() { return sycl::ext::oneapi::this_work_item::get_sub_group(); }
XPUNORM_INLINE uint32_t group_id() { return item().get_group(0); }
#ifdef __NVPTX__
// DPC++ would read all three of a work-item's coordinates, and the first load waits for that.
XPUNORM_INLINE int local_id() { return item().get_local_id(0); }
XPUNORM_INLINE int sub_group_lane() { return uint32_t(local_id()) % kSubGroup; }
XPUNORM_INLINE int sub_group_id() { return uint32_t(local_id()) / kSubGroup; }
#else
XPUNORM_INLINE int sub_group_lane() { return sub_group().get_local_linear_id(); }
XPUNORM_INLINE int sub_group_id() { return sub_group().get_group_linear_id(); }
// SYCL does not say how sub-groups map to local ids, so positions are derived from the sub-group.
XPUNORM_INLINE int local_id() { return sub_group_id() * kSubGroup + sub_group_lane(); }
#endif
XPUNORM_INLINE void barrier() { sycl::group_barrier(item().get_group()); }

// Pointers in an argument struct are generic; without this cast their loads stay generic too.
template <class T>
using Global = __attribute__((opencl_global)) T;
template <class T>
XPUNORM_INLINE Global<T>* global(const void* pointer) {
  return (Global<T>*)(uintptr_t)pointer;
}

template <class T>
using Local = __attribute__((opencl_local)) T;
template <class T, int Count>
XPUNORM_INLINE Local<T>* local_array() {
  struct alignas(64) Storage {
    T values[Count];
  };
  return (Local<T>*)sycl::ext::oneapi::group_local_memory_for_overwrite<Storage>(item().get_group())
      .get_decorated();
}

XPUNORM_INLINE void prefetch(Global<char>* address) {
#ifdef __NVPTX__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#else
  sycl::decorated_global_ptr<char>(address).prefetch(1);
#endif
}

// Reads 16 bytes that no other work-group will want. On NVIDIA they then push nothing out of the L1 cache.
template <class Words>
XPUNORM_INLINE Words read_once(Global<char>* address) {
#ifdef __NVPTX__
  uint32_t a, b, c, d;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
               : "l"(address));
  return {a, b, c, d};
#else
  return *(Global<Words>*)address;
#endif
}

// PTX has no math library here, so these three come from instructions.
XPUNORM_INLINE float inverse_root(float x) {
#ifdef __NVPTX__
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sycl::rsqrt(x);
#endif
}

XPUNORM_INLINE float reciprocal(float x) {
#ifdef __NVPTX__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

XPUNORM_INLINE float exponential(float x) {
#ifdef __NVPTX__
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sycl::exp(x);
#endif
}

XPUNORM_INLINE double inverse_root(double x) { return 1.0 / __builtin_sqrt(x); }
XPUNORM_INLINE double reciprocal(double x) { return 1.0 / x; }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where 14 Taylor terms reach double precision. The clamp
// keeps 2^n normal; a sigmoid is 0 or 1 to 300 places beyond it.
XPUNORM_INLINE double exponential(double x) {
  constexpr double kLimit = 708, kLog2E = 1.4426950408889634;
  constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  x = x > kLimit ? kLimit : x < -kLimit ? -kLimit : x;
  const int n = x == x ? int(x * kLog2E + (x < 0 ? -0.5 : 0.5)) : 0;
  const double r = x - n * kLn2High - n * kLn2Low;
  double series = 1;
  XPUNORM_UNROLL
  for (int term = 13; term > 0; --term) series = 1 + series * r * (1.0 / term);
  return series * sycl::bit_cast<double>(int64_t(n + 1023) << 52);
}

#ifdef __NVPTX__
// Converts two floats to two float8, saturating. For an older GPU, the host turns these lines into comments.
XPUNORM_INLINE uint32_t pack_float8(bool e4m3, float low, float high) {
  uint16_t pair;
  if (e4m3) {
    asm("XPUNORM_SM89 cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("XPUNORM_SM89 cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
#endif

// Converts two floats to two bfloat16 in one word, rounded to nearest even.
XPUNORM_INLINE uint32_t pack_bfloat16(float low, float high) {
#ifdef __NVPTX__
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  const auto rounded = [](float x) XPUNORM_LAMBDA {
    const uint32_t bits = sycl::bit_cast<uint32_t>(x);
    return x == x ? bits + 0x7fff + (bits >> 16 & 1) : 0x7fc00000;
  };
  return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
#endif
}

}  // namespace xpunorm
