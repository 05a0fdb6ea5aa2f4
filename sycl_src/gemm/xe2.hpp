// The tile for many rows on Xe2, Xe3 and Max, which have 2D block loads.
//
// It calls the instructions of SPV_INTEL_2d_block_io. A joint_matrix would load rows of 32 bytes, and so
// touch every cache line twice.
#pragma once

#include "gemm/dpas.hpp"
#include "gemm/epilogue.hpp"
#include "gemm/input.hpp"

namespace xpunorm {

using Coordinates = int __attribute__((ext_vector_type(2)));  // the column, then the row

}  // namespace xpunorm

// Each takes the bytes of an element, the block's width, height and count, and then the surface.
#define XPUNORM_2D_BLOCK(name, ...)                                                                    \
  SYCL_EXTERNAL __attribute__((convergent)) void name(int, int, int, int, xpunorm::Global<void>* base, \
                                                      int width, int height, int pitch,                \
                                                      xpunorm::Coordinates __VA_OPT__(, ) __VA_ARGS__)
XPUNORM_2D_BLOCK(__spirv_Subgroup2DBlockLoadINTEL, __attribute__((opencl_private)) void* to);
XPUNORM_2D_BLOCK(__spirv_Subgroup2DBlockLoadTransposeINTEL, __attribute__((opencl_private)) void* to);
XPUNORM_2D_BLOCK(__spirv_Subgroup2DBlockPrefetchINTEL);
#undef XPUNORM_2D_BLOCK

namespace xpunorm {

// Some rows of a matrix of 16-bit elements. A block reads zeros outside them. The planner sees to it that
// each row begins on a cache line.
struct Surface {
  static constexpr int kBlockRows = 16;
  static constexpr int kParts = kEngineDepth / kDpasDepth;
  using Private = __attribute__((opencl_private)) void;

  Global<char>* base;
  int width, height, pitch;  // the width and the pitch are in bytes

  // Reads 16 rows from element `k` on, one cache line of each. The fragments are [part of K][8 rows].
  XPUNORM_INLINE void load_left(Pack<LeftFragment, 2 * kParts>& fragments, int row, int k) const {
    __spirv_Subgroup2DBlockLoadINTEL(2, kDpasDepth, kBlockRows, kParts, base, width, height, pitch,
                                     Coordinates{k, row}, (Private*)&fragments);
  }

  // Reads 16 rows as the columns of a right operand. The hardware transposes at most 32 bytes of each.
  XPUNORM_INLINE RightFragment load_right(int row, int k) const {
    RightFragment fragment;
    __spirv_Subgroup2DBlockLoadTransposeINTEL(4, kDpasDepth / 2, kBlockRows, 1, base, width, height, pitch,
                                              Coordinates{k / 2, row}, (Private*)&fragment);
    return fragment;
  }

  template <int Rows>
  XPUNORM_INLINE void prefetch(int row, int k) const {
    __spirv_Subgroup2DBlockPrefetchINTEL(2, kDpasDepth, Rows, kParts, base, width, height, pitch,
                                         Coordinates{k, row});
  }
};

// Both operands lie with K along their rows, so the right one must be transposed, which touches each of its
// lines twice. That one is the input, of which a tile has fewer rows. So the totals are (column, row).
template <Type Element, int Rows, int Columns, int SubGroups>
class ManyRowsTile {
  static constexpr int kBlock = Surface::kBlockRows, kDown = Rows / kBlock, kInHalf = Columns / 2 / kBlock;

  TotalFragment totals_[kDown][Columns / 8];

 public:
  static constexpr int kRows = Rows, kPassRows = 8, kPadding = 0;
  static constexpr int kLocalFloats = SubGroups * kPassRows * Columns;

  XPUNORM_INLINE void multiply(const GemmArgs& args, const Block& block, int, int tile_row, Local<float>*) {
    const Surface input{global<char>(args.input) + 2 * Input<true>(args, block).start(tile_row), 2 * args.k,
                        Rows, int(2 * args.input_pitch)};
    const auto weight_of = [&](int half) XPUNORM_LAMBDA {
      const ProductArgs w = block.product(half);
      const int first = smaller(block.weight_row(half), w.n - kBlock);
      return Surface{global<char>(w.weight) + 2 * (block.batch * args.weight_batch + first * w.pitch),
                     2 * args.k, smaller(w.n - first, Columns / 2), int(2 * w.pitch)};
    };
    const Surface weights[] = {weight_of(0), weight_of(1)};

    // Sub-groups that will read the same lines share the work of asking for them: two for the input, and four
    // for the weights.
    constexpr int kWeightShare = kInHalf > 2 ? 2 * kBlock : kBlock;
    const Surface shared_weight = weight_of(block.down % 2);
    const auto fetch_ahead = [&](int k) XPUNORM_LAMBDA {
      if (option::across() == 1)
        input.prefetch<Rows>(0, k);
      else
        input.prefetch<Rows / 2>(block.across % 2 * Rows / 2, k);
      shared_weight.prefetch<kWeightShare>(block.down / 2 % 2 * kWeightShare, k);
    };

    repeat_inline<kDown * Columns / 8>([&](int at) { totals_[at % kDown][at / kDown] = 0; });
    int k = 0;
    XPUNORM_NO_UNROLL
    do {  // a branch that skipped this loop would make the compiler keep two copies of the totals
      if (option::prefetch()) fetch_ahead(k + option::prefetch() * kEngineDepth);
      RightFragment right[Surface::kParts][kDown];
      repeat_inline<Surface::kParts * kDown>([&](int at) {
        right[at / kDown][at % kDown] = input.load_right(at % kDown * kBlock, k + at / kDown * kDpasDepth);
      });
      repeat_inline<2 * kInHalf>([&](int j) {
        Pack<LeftFragment, 2 * Surface::kParts> left;
        weights[j / kInHalf].load_left(left, j % kInHalf * kBlock, k);
        repeat_inline<Surface::kParts * kDown * 2>([&](int at) {
          const int part = at / (kDown * 2), i = at / 2 % kDown, eight = at % 2;
          TotalFragment& total = totals_[i][2 * j + eight];
          total = dpas<Element>(left[2 * part + eight], right[part][i], total);
        });
      });
    } while ((k += kEngineDepth) < args.k);
  }

  // A lane holds one row, so a pass takes half of the lanes.
  XPUNORM_INLINE void unload(int pass, const Block& block, const Sums& sums) const {
    const uint32_t lane = sub_group_lane();
    if (lane / kPassRows != pass % 2) return;
    repeat_inline<Columns / 8>([&](int j) {
      const int column = block.tile_column(j / (2 * kInHalf)) + j % (2 * kInHalf) * 8;
      sums.replace(block.down * kPassRows + lane % kPassRows, column,
                   sycl::bit_cast<Pack<float, 8>>(totals_[pass / 2][j]));
    });
  }
};

}  // namespace xpunorm
