// Takes the place of sycl_src/gemm/nvidia.hpp on the CPU device: what the PTX manual says of each
// instruction.
#pragma once

#include "gemm/block.hpp"

namespace xpunorm {

XPUNORM_INLINE uint32_t of_lane(uint32_t word, int lane) {
  return sycl::select_from_group(sub_group(), word, lane);
}

template <Type Element>
XPUNORM_INLINE void multiply_16x8x16(Pack<float, 4>& sums, Quad a, uint32_t b0, uint32_t b1) {
  const int row = sub_group_lane() / 4, column = sub_group_lane() % 4 * 2;
  XPUNORM_NO_UNROLL
  for (int pair = 0; pair < 8; ++pair) {
    const Pack<uint32_t, 2> left =
        generate<2>([&](int i) { return of_lane(pair < 4 ? a[i] : a[2 + i], 4 * row + pair % 4); });
    const Pack<uint32_t, 2> right =
        generate<2>([&](int j) { return of_lane(pair < 4 ? b0 : b1, 4 * (column + j) + pair % 4); });
    repeat<8>([&](int at) {
      const int i = at / 4, j = at / 2 % 2, k = at % 2;
      sums[2 * i + j] += unpack(Element, left, 2 * i + k) * unpack(Element, right, 2 * j + k);
    });
  }
}

XPUNORM_INLINE Quad load_matrices(Local<Quad>* row) {
  const Quad own = *row;
  Quad result = {};
  repeat<16>([&](int at) {
    const uint32_t word = of_lane(own[at % 4], at / 4 * 8 + sub_group_lane() / 4);
    if (at % 4 == sub_group_lane() % 4) result[at / 4] = word;
  });
  return result;
}

XPUNORM_INLINE void start_copy(Local<Quad>* target, Global<uint16_t>* source) {
  *target = *(Global<Quad>*)source;
}
XPUNORM_INLINE void close_copies() {}
template <int Pending>
XPUNORM_INLINE void await_copies() {}

}  // namespace xpunorm
