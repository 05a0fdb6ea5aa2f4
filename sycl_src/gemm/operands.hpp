// The matrices that one work-group multiplies, and how their rows are read.
#pragma once

#include <limits>

#include "common/memory.hpp"
#include "common/reduce.hpp"

namespace xpunorm {

using Chunk = Pack<float, kChunk>;
using Quad = uint32_t __attribute__((ext_vector_type(4), may_alias));  // one 16-byte access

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

  // Each weight begins a new tile, so a tile never spans two. Masks, as with ?: the compiler
  // picks among the fields' addresses, and copies the whole argument struct to the stack.
  XPUNORM_INLINE Product(const GemmArgs& args, int batch, int tile, int columns)
      : weight(args.weight0),
        bias(args.bias0),
        out(args.out0),
        pitch(args.pitch0),
        start(batch * args.weight_batch),
        n(args.n0) {
    const auto offer = [&](void* next_weight, void* next_bias, void* next_out, int64_t next_pitch,
                           int next_n) XPUNORM_LAMBDA {
      const bool past = tile >= divide_up(n, columns);
      tile -= past ? divide_up(n, columns) : 0;
      const auto pick = [past](auto own, auto next) XPUNORM_LAMBDA {
        return decltype(own)(uint64_t(own) ^ ((uint64_t(own) ^ uint64_t(next)) & -uint64_t(past)));
      };
      weight = pick(weight, next_weight), bias = pick(bias, next_bias), out = pick(out, next_out);
      pitch = pick(pitch, next_pitch), n = pick(n, next_n);
    };
    offer(args.weight1, args.bias1, args.out1, args.pitch1, args.n1);
    offer(args.weight2, args.bias2, args.out2, args.pitch2, args.n2);
    offer(args.weight3, args.bias3, args.out3, args.pitch3, args.n3);
    first_column = tile * columns;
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
