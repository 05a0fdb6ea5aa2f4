// The matrices that one work-group multiplies, and how their rows are read.
#pragma once

#include <limits>

#include "common/memory.hpp"
#include "common/reduce.hpp"

namespace xpunorm {

inline constexpr int kChunk = 8;  // elements along K that a lane reads at once
using Chunk = Pack<float, kChunk>;

// Elements k to k + 7 of a row of `depth`. Past the end it repeats earlier elements, which needs no
// branch; the input is zeroed there, so they add nothing.
XPUNORM_INLINE Chunk read_chunk(Type type, const void* base, int64_t row, int k, int depth) {
  if (option::aligned()) return load<float, kChunk>(type, base, row + smaller(k, depth - kChunk));
  return generate<kChunk>(
      [&](int i) { return load<float, 1>(type, base, row + smaller(k + i, depth - 1))[0]; });
}

XPUNORM_INLINE Chunk read_input(const GemmArgs& args, int64_t row, int k) {
  const Chunk x = read_chunk(type::input(), args.input, row, k, args.k);
  return generate<kChunk>([&](int i) { return (option::aligned() ? k : k + i) < args.k ? x[i] : 0.0f; });
}

// The weight that a work-group's columns belong to, with its bias and its output.
struct Product {
  void *weight, *bias, *out;
  int64_t pitch, start;  // row n of the weight begins at element start + n * pitch
  int n, first_column;

  // Each weight begins a new tile, so a tile never spans two.
  XPUNORM_INLINE Product(const GemmArgs& args, int batch, int tile, int columns)
      : start(batch * args.weight_batch) {
    const auto offer = [&](void* a_weight, void* a_bias, void* an_out, int64_t a_pitch, int an_n)
                           XPUNORM_LAMBDA {
                             if (tile < 0) return;
                             weight = a_weight, bias = a_bias, out = an_out, pitch = a_pitch, n = an_n,
                             first_column = tile * columns;
                             tile -= divide_up(an_n, columns);
                           };
    __builtin_assume(tile >= 0);
    offer(args.weight0, args.bias0, args.out0, args.pitch0, args.n0);
    if (type::weight1() != Type::absent) offer(args.weight1, args.bias1, args.out1, args.pitch1, args.n1);
    if (type::weight2() != Type::absent) offer(args.weight2, args.bias2, args.out2, args.pitch2, args.n2);
    if (type::weight3() != Type::absent) offer(args.weight3, args.bias3, args.out3, args.pitch3, args.n3);
  }
};

// rstd from a sub-group's sum of squares. If that overflowed, squares(scale) takes it again over
// values scaled by a power of two.
template <class Squares>
XPUNORM_INLINE float rstd_of(float lane_total, int width, float eps, Squares squares) {
  constexpr float kShrink = shrink_factor<float>();
  const float total = reduce_lanes(lane_total);
  if (total <= std::numeric_limits<float>::max()) return inverse_root(total / width + eps);
  return inverse_root(reduce_lanes(squares(kShrink)) / width) * kShrink;
}

// This lane's share of the squares of an input row.
XPUNORM_INLINE float input_squares(const GemmArgs& args, int64_t row, float scale) {
  float total = 0;
  XPUNORM_NO_UNROLL
  for (int k = sub_group_lane() * kChunk; k < args.k; k += kSubGroup * kChunk) {
    const Chunk x = read_input(args, row, k) * scale;
    total += dot(x, x);
  }
  return total;
}

}  // namespace xpunorm
