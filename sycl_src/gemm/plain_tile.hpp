// A sub-group's tile of the product in ordinary arithmetic, for any dtype, shape and alignment.
#pragma once

#include "gemm/operands.hpp"

namespace xpunorm {

// `DepthLanes` neighbouring lanes share a column and split K, which suits few rows; the other lanes
// take other columns.
template <int Rows, int Columns, int Depth, int DepthLanes>
class PlainTile {
  static constexpr int kColumnLanes = kSubGroup / DepthLanes;
  static constexpr int kPerLane = Columns / kColumnLanes;
  static constexpr int kStep = DepthLanes * kChunk;
  static_assert(kSubGroup % DepthLanes == 0 && Columns % kColumnLanes == 0 && Depth % kStep == 0);

  const int depth_lane_ = sub_group_lane() % DepthLanes, column_lane_ = sub_group_lane() / DepthLanes;
  Pack<Pack<float, kPerLane>, Rows> sums_ = {};

 public:
  using Staged = float;
  static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth;
  static constexpr int kPassRows = Rows < 8 ? Rows : 8;
  static constexpr int kScratch = 0;
  static constexpr bool kNarrowRange = false;

  static XPUNORM_INLINE void stage(Local<Staged>* at, const Chunk& x) {
    repeat<2>([&](int i) {
      ((Local<Quad>*)at)[i] =
          Quad{bits_of(x[4 * i]), bits_of(x[4 * i + 1]), bits_of(x[4 * i + 2]), bits_of(x[4 * i + 3])};
    });
  }

  // This tile reads the weight as it multiplies.
  XPUNORM_INLINE void fetch(const Product&, int, int, int) {}
  XPUNORM_INLINE void commit(Local<Staged>*) {}

  XPUNORM_INLINE void accumulate(Local<Staged>* a, int pitch, Local<Staged>*, const Product& b, int column,
                                 int k, int depth) {
    // One row leaves the registers to have every load of the stage in flight at once.
#pragma unroll(Rows == 1 ? Depth / kStep : 1)
    for (int step = 0; step < Depth / kStep; ++step) {
      const int offset = step * kStep + depth_lane_ * kChunk;
      const auto weights = generate<kPerLane>([&](int j) {
        const int n = smaller(column + j * kColumnLanes + column_lane_, b.n - 1);
        return read_chunk(type::weight0(), b.weight, b.start + n * b.pitch, k + offset, depth);
      });
      repeat<Rows>([&](int r) {
        Local<Quad>* at = (Local<Quad>*)(a + r * pitch + offset);
        const Quad low = at[0], high = at[1];
        const Chunk x = generate<kChunk>([&](int i) { return float_of(i < 4 ? low[i] : high[i - 4]); });
        repeat<kPerLane>([&](int j) { sums_[r][j] += dot(x, weights[j]); });
      });
    }
  }

  // Rows pass * kPassRows onwards.
  XPUNORM_INLINE void unload(int pass, Local<float>* c, int pitch) const {
    repeat<Rows>([&](int r) {
      if (r / kPassRows != pass) return;
      repeat<kPerLane>([&](int j) {
        const float total = reduce_lanes(sums_[r][j], DepthLanes);
        if (depth_lane_ == 0) c[r % kPassRows * pitch + j * kColumnLanes + column_lane_] = total;
      });
    });
  }
};

}  // namespace xpunorm
