// What happens to one row of float32 accumulators. A sub-group does it, with the row in local memory.
#pragma once

#include "gemm/operands.hpp"

namespace xpunorm {

// `row` holds `Splits` partial products of `Columns` columns, `SplitPitch` apart. `scale` is the input
// row's rstd, or alpha.
template <int Columns, int Splits, int SplitPitch>
XPUNORM_INLINE void finish_row(const GemmArgs& args, const Product& product, int batch, int m,
                               Local<float>* row, float scale) {
  using Tensor = Operand<float, 1>;
  const int64_t index = int64_t(batch) * args.m + m, start = index * product.n + product.first_column;
  const Tensor out{type::out0(), product.out, start};
  const Tensor residual_out{type::residual_out(), args.residual_out, start};
  const Tensor bias{type::bias0(), product.bias, batch * args.bias_batch + product.first_column};
  const Tensor residual{type::residual(), args.residual,
                        batch * args.residual_batch + m * args.residual_pitch + product.first_column};
  const int width = smaller(Columns, product.n - product.first_column);
  const auto each_column = [&](auto visit) XPUNORM_LAMBDA {
    XPUNORM_NO_UNROLL
    for (int column = sub_group_lane(); column < width; column += kSubGroup) visit(column);
  };

  each_column([&](int column) {
    Pack<float, 1> x = {
        sum(generate<Splits>([&](int split) { return float(row[split * SplitPitch + column]); }))};
    x = x * scale;
    if (bias && product.bias) x = x + bias[column];
    if (residual) x = x + residual[column] * args.beta;
    if (!option::norm_last()) return out.put(column, x);
    if (residual_out) residual_out.put(column, x);
    row[column] = round_to(residual_out.type, x)[0];
  });
  if (!option::norm_last()) return;

  // Each lane reads back only what it wrote, so no barrier is needed.
  const auto squares = [&](float factor) XPUNORM_LAMBDA {
    float total = 0;
    each_column([&](int column) { total += (row[column] * factor) * (row[column] * factor); });
    return total;
  };
  const float rstd = rstd_of(squares(1), width, args.eps, squares);
  if (type::stats() != Type::absent && sub_group_lane() == 0) global<float>(args.stats)[index] = rstd;
  const Tensor norm_weight{type::norm_weight(), args.norm_weight, batch * args.norm_weight_batch};
  each_column([&](int column) {
    const Pack<float, 1> y = {row[column] * rstd};
    out.put(column, norm_weight ? y * (norm_weight[column] + args.weight_offset) : y);
  });
}

}  // namespace xpunorm
