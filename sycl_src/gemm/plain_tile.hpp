// A sub-group's tile for few rows, in ordinary arithmetic. All its lanes split K.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/weight.hpp"

namespace xpunorm {

template <int Rows, int Columns>
class PlainTile {
  Pack<Pack<float, Columns>, Rows> sums_ = {};

 public:
  static constexpr Type kElement = Type::float32;
  static constexpr int kRows = Rows, kColumns = Columns, kAccesses = 1;
  static constexpr int kDepthLanes = kSubGroup, kScratch = 0;

  XPUNORM_INLINE explicit PlainTile(Local<float>*) {}

  template <class Weights>
  XPUNORM_INLINE void multiply(const Pack<Chunk, Rows>& rows, const Weights* pieces, int chunk) {
    repeat<Columns>([&](int j) {
      if (j >= option::columns()) return;
      repeat<Rows>([&](int r) { sums_[r][j] += pieces[j].times(rows[r], chunk) * pieces[j].scale(); });
    });
  }

  XPUNORM_INLINE void unload(const Block& block, const Sums& sums) const {
    repeat<Rows * Columns>([&](int at) {
      const int r = at / Columns, j = at % Columns;
      if (r >= option::rows() || j >= option::columns()) return;
      const float total = reduce_lanes(sums_[r][j]);
      if (sub_group_lane() == 0) *sums.at(block.split, r, block.tile_column(j % 2) + j / 2) = total;
    });
  }
};

}  // namespace xpunorm
