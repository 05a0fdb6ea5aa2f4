// Reductions in a fixed order, so that two runs give the same bits.
#pragma once

#include "abi.hpp"
#include "common/pack.hpp"

namespace xpunorm {

// Returns the factor by which a row is scaled if its squares overflow. It is small enough that the squares of
// any finite row have a finite sum, and exact, as a power of two.
template <class Real>
XPUNORM_INLINE constexpr Real shrink_factor() {
  if constexpr (sizeof(Real) == 8) {
    return 0x1p-530;
  } else {
    return 0x1p-76f;
  }
}

struct Add {
  template <class T>
  XPUNORM_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

// The maximum of magnitudes, whose identity is zero, as that of a sum is. It keeps a NaN.
struct Max {
  template <class T>
  XPUNORM_INLINE T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

// Reduces over each run of `lanes` lanes of the sub-group, a power of two. Every lane gets the result.
template <class T, class Op = Add>
XPUNORM_INLINE T reduce_lanes(T value, int lanes = kSubGroup, Op op = {}) {
  XPUNORM_UNROLL
  for (int step = 1; step < kSubGroup; step *= 2) {
    if (step < lanes) value = op(value, sycl::permute_group_by_xor(sub_group(), value, step));
  }
  return value;
}

// The work-items that share a row: a power of two within a sub-group, or several whole sub-groups. A
// work-group holds option::slots() teams.
template <class Real>
class Team {
  static constexpr int kMaxValues = 2;
  static constexpr int kBuffer = kMaxValues * kMaxGroup / kSubGroup;
  // Two buffers are used in turn, so that the barrier of one reduction also ends the reads of the last.
  Local<Real>* const buffers_ = local_array<Real, 2 * kBuffer>();
  int turn_ = 0;

 public:
  const int lanes = option::lanes();
  const int slot = option::slots() == 1 ? 0 : uint32_t(local_id()) / uint32_t(lanes);
  const int lane = local_id() - slot * lanes;

  template <int N, class Op = Add>
  XPUNORM_INLINE Pack<Real, N> reduce(Pack<Real, N> x, Op op = {}) {
    static_assert(N <= kMaxValues);
    repeat<N>([&](int i) { x[i] = reduce_lanes(x[i], lanes, op); });
    if (lanes <= kSubGroup) return x;

    Local<Real>* buffer = buffers_ + turn_ * kBuffer;
    turn_ ^= 1;
    if (sub_group_lane() == 0) repeat<N>([&](int i) { buffer[sub_group_id() * N + i] = x[i]; });
    barrier();
    const int parts = lanes / kSubGroup;
    x = {};
    // Each run of `span` lanes adds up all the parts, so that a small team needs few shuffles.
    const int span = parts <= 2                     ? 2
                     : parts <= 4                   ? 4
                     : parts <= 8 || kSubGroup == 8 ? 8
                     : parts <= 16                  ? 16
                                                    : kSubGroup;
    XPUNORM_NO_UNROLL
    for (int first = 0; first < parts; first += span) {
      const int part = first + (sub_group_lane() & (span - 1));
      if (part >= parts) continue;
      repeat<N>([&](int i) { x[i] = op(x[i], buffer[(slot * parts + part) * N + i]); });
    }
    return generate<N>([&](int i) { return reduce_lanes(x[i], span, op); });
  }
};

}  // namespace xpunorm
