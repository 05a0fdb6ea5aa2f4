// What happens to the float32 sums, which wait in local memory: scale, bias, then the gate, or the residual
// and the norm. A team of option::lanes() work-items takes a row, N columns at a time each.
#pragma once

#include <limits>

#include "common/activation.hpp"
#include "common/reduce.hpp"
#include "gemm/block.hpp"

namespace xpunorm {

// The float32 sums of some rows of a block, in local memory. Each split of K has a partial sum of its own.
struct Sums {
  Local<float>* const first;
  const int rows, pitch;

  XPUNORM_INLINE Sums(Local<float>* memory, int rows, const Block& block, int padding = kSumPadding)
      : first(memory), rows(rows), pitch(block.columns + padding) {}

  XPUNORM_INLINE Local<float>* at(int split, int row, int column) const {
    return first + (split * rows + row) * pitch + column;
  }

  template <int N>
  XPUNORM_INLINE Pack<float, N> part(int split, int row, int column) const {
    if constexpr (N == 1) {
      return {*at(split, row, column)};
    } else {
      const auto quads =
          generate<N / 4>([&](int i) { return Quad(((Local<Quad>*)at(split, row, column))[i]); });
      return generate<N>([&](int i) { return float_of(quads[i / 4][i % 4]); });
    }
  }

  template <int N>
  XPUNORM_INLINE Pack<float, N> total(int row, int column) const {
    Pack<float, N> x = part<N>(0, row, column);
    XPUNORM_NO_UNROLL
    for (int split = 1; split < option::splits(); ++split) x = x + part<N>(split, row, column);
    return x;
  }

  template <int N>
  XPUNORM_INLINE void replace(int row, int column, const Pack<float, N>& x) const {
    if constexpr (N == 1) {
      *at(0, row, column) = x[0];
    } else {
      repeat<N / 4>([&](int i) {
        ((Local<Quad>*)at(0, row, column))[i] =
            Quad{bits_of(x[4 * i]), bits_of(x[4 * i + 1]), bits_of(x[4 * i + 2]), bits_of(x[4 * i + 3])};
      });
    }
  }
};

// Finishes row `r` of the sums, which is row `row` of the result. A row that is not `live` only takes part in
// the reductions.
template <int N>
XPUNORM_INLINE void finish_row(const GemmArgs& args, const Block& block, const Sums& sums, int r, int row,
                               bool live, float scale) {
  using Tensor = Operand<float, N>;
  const ProductArgs product = block.product(0);
  const int64_t index = int64_t(block.batch) * args.m + row, start = index * product.n + block.first_column;
  const Tensor out{type::out(), product.out, start};
  const int width = live ? smaller(block.outputs, product.n - block.first_column) : 0;
  const int lane = uint32_t(sub_group_lane()) % option::lanes();
  const auto each_vector = [&](auto visit) XPUNORM_LAMBDA {
    XPUNORM_NO_UNROLL
    for (int column = lane * N; column < width; column += option::lanes() * N) visit(column);
  };
  const auto biased = [&](int half, int column) XPUNORM_LAMBDA {
    const Tensor bias{type::bias(), block.product(half).bias,
                      block.batch * args.bias_batch + block.first_column};
    const auto x = sums.total<N>(r, half * block.outputs + column) * scale;
    return bias && bias.base ? x + bias[column] : x;
  };
  if (option::input_norm() || option::gated()) {
    return each_vector([&](int column) XPUNORM_LAMBDA {
      const auto x = biased(0, column);
      out.put(column, option::gated() ? Gate<float, N, true>(x).value() * biased(1, column) : x);
    });
  }

  constexpr float kShrink = shrink_factor<float>();
  const Tensor sum{type::output_sum(), args.output_sum, start};
  const Tensor residual{
      type::output_residual(), args.output_residual,
      block.batch * args.output_residual_batch + row * args.output_residual_pitch + block.first_column};
  float squares = 0, small_squares = 0;  // the second serves if the first overflows
  each_vector([&](int column) XPUNORM_LAMBDA {
    auto x = biased(0, column);
    if (residual) x = x + residual[column] * args.beta;
    if (!option::output_norm()) return out.put(column, x);
    if (sum) sum.put(column, x);
    x = round_to(sum.type, x);
    sums.replace(r, column, x);  // each work-item reads back only what it wrote, so no barrier is needed
    squares += dot(x, x), small_squares += dot(x * kShrink, x * kShrink);
  });
  if (!option::output_norm()) return;

  squares = reduce_lanes(squares, option::lanes()),
  small_squares = reduce_lanes(small_squares, option::lanes());
  const bool finite = squares <= std::numeric_limits<float>::max();
  const float rstd = inverse_root(finite ? squares / product.n + args.eps : small_squares / product.n) *
                     (finite ? 1 : kShrink);
  if (type::stats() != Type::absent && live && lane == 0) global<float>(args.stats)[index] = rstd;
  const Tensor norm_weight{type::output_norm_weight(), args.output_norm_weight,
                           block.batch * args.output_norm_weight_batch};
  each_vector([&](int column) XPUNORM_LAMBDA {
    const auto y = sums.part<N>(0, r, column) * rstd;
    out.put(column, norm_weight ? y * (norm_weight[column] + args.weight_offset) : y);
  });
}

// Finishes all the rows of the sums. row_of(r) is the row of the result, or -1 if another block has it.
// scale_of(r) is the input row's rstd, or alpha.
template <class RowOf, class ScaleOf>
XPUNORM_INLINE void finish(const GemmArgs& args, const Block& block, const Sums& sums, RowOf row_of,
                           ScaleOf scale_of) {
  const int teams = kSubGroup / option::lanes();  // in a sub-group
  XPUNORM_NO_UNROLL
  for (int first = sub_group_id() * teams; first < sums.rows; first += block.sub_groups * teams) {
    const int wanted = first + uint32_t(sub_group_lane()) / option::lanes(),
              r = smaller(wanted, sums.rows - 1);
    const int row = row_of(r);
    const bool live = wanted == r && row >= 0 && row < args.m;
    const float scale = scale_of(r);
    if (option::vectors()) {
      finish_row<kChunk>(args, block, sums, r, row, live, scale);
    } else {
      finish_row<1>(args, block, sums, r, row, live, scale);
    }
  }
}

}  // namespace xpunorm
