// When the loops for few rows apply a norm's rstd: before the product, or in the epilogue.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/input.hpp"

namespace xpunorm {

// Usually the loop sums the squares, and rstd multiplies the products. But in float16, input * weight
// overflows for large rows and vanishes for small ones, where the normalised value does neither. So where
// the loop multiplies in that type, rstd is taken first, and applied before the rounding.
template <Type Element, class Source, int Rows>
class RowScales {
  const GemmArgs& args_;
  const Block& block_;
  const Source& input_;
  Local<float>* const values_;  // each row's rstd, or each split's sums of squares

 public:
  static XPUNORM_INLINE bool come_first() { return Element == Type::float16 && option::input_norm(); }
  static XPUNORM_INLINE bool come_last() { return Element != Type::float16 && option::input_norm(); }

  XPUNORM_INLINE RowScales(const GemmArgs& args, const Block& block, const Source& input,
                           Local<float>* memory)
      : args_(args), block_(block), input_(input), values_(memory) {
    if (!come_first()) return;
    XPUNORM_NO_UNROLL
    for (int r = sub_group_id(); r < block.rows; r += block.sub_groups) {
      const float rstd = input.measured(block.first_row + r, kSubGroup);
      if (sub_group_lane() == 0) values_[r] = rstd;
    }
    barrier();
  }

  // Returns what row `r` is multiplied by before the product.
  XPUNORM_INLINE float first(int r) const { return come_first() ? values_[r] : 1; }

  // Notes the sum of the squares of row `r` over this sub-group's split of K.
  XPUNORM_INLINE void note_squares(int r, float total) const {
    if (come_last()) values_[block_.split * Rows + r] = total;
  }

  // Ends the kernel, once this sub-group has unloaded its tile and noted its squares.
  XPUNORM_INLINE void finish_block(const Sums& sums) const {
    if (input_.keeps_sum()) input_.store_sum();
    barrier();
    const auto row_of = [&](int r) XPUNORM_LAMBDA { return block_.first_row + r; };
    finish(args_, block_, sums, row_of, [&](int r) XPUNORM_LAMBDA {
      if (!come_last()) return args_.alpha;
      float total = 0;
      XPUNORM_NO_UNROLL
      for (int split = 0; split < option::splits(); ++split) total += values_[split * Rows + r];
      return input_.rstd(row_of(r), total);
    });
  }
};

}  // namespace xpunorm
