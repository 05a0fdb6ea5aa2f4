// The main loop for decoding, which is bound by reading the weight once. It also takes whatever the loop for
// many rows cannot.
//
// Each lane reads 16 bytes from each of several rows of the weight, and the matching piece of the input from
// cache. A tile says which rows those are, and multiplies them. Nothing is shared between sub-groups until
// the end.
#pragma once

#include "gemm/plain_tile.hpp"
#include "gemm/row_scales.hpp"
#include "gemm/weight.hpp"
#if XPUNORM_SUB_GROUP == 32
#include "gemm/tensor_cores.hpp"
#else
#include "gemm/xmx.hpp"
#endif

namespace xpunorm {

#if XPUNORM_SUB_GROUP == 32
using FewRowsCodebook = ShuffledCodebook;
#else
using FewRowsCodebook = GlobalCodebook;  // aligned quantised weights take gemm/quantised.hpp there
#endif

// `LocalBytes` is the local memory that the planner counts on.
template <class Tile, bool kAligned, int SubGroups, int LocalBytes>
XPUNORM_INLINE void few_rows(const GemmArgs& args) {
  using Weights = Piece<kAligned, FewRowsCodebook>;
  constexpr int kRows = Tile::kRows, kDepthLanes = Tile::kDepthLanes, kOtherLanes = kSubGroup / kDepthLanes;
  constexpr int kLaneRows = kRows / kOtherLanes, kLaneColumns = Tile::kColumns / kOtherLanes;
  constexpr int kTileFloats = std::max(kRows * (Tile::kColumns + kSumPadding), Tile::kScratch);
  static_assert(SubGroups * (kTileFloats + kRows) * sizeof(float) == LocalBytes);
  Local<float>* const row_values = local_array<float, LocalBytes / sizeof(float)>();
  // This comes last, since a PTX image's local memory is cut down to what its plan uses.
  Local<float>* const shared = row_values + SubGroups * kRows;

  const Block block(args);
  const Input<kAligned> input(args, block);
  const int depth_lane = uint32_t(sub_group_lane()) % kDepthLanes;
  const int other_lane = kOtherLanes == 1 ? 0 : uint32_t(sub_group_lane()) / kDepthLanes;
  const auto each_row = [&](auto visit) XPUNORM_LAMBDA {
    repeat<kLaneRows>([&](int i) {
      if (i * kOtherLanes < option::rows()) [[clang::always_inline]]
        visit(i, i * kOtherLanes + other_lane);
    });
  };
  const auto each_column = [&](auto visit) XPUNORM_LAMBDA {
    repeat<kLaneColumns>([&](int j) {
      const ProductArgs w = block.product(j % 2);
      const int row = smaller(block.weight_row(j % 2) + j / 2 * kOtherLanes + other_lane, w.n - 1);
      if (j * kOtherLanes < option::columns()) [[clang::always_inline]]
        visit(j, w, row);
    });
  };

  const RowScales<Tile::kElement, Input<kAligned>, kRows> scales(args, block, input, row_values);
  Pack<float, kLaneRows> rstds = {}, squares = {};
  each_row([&](int i, int r) { rstds[i] = scales.first(r); });
  const auto codebooks = generate<2>([&](int half) { return FewRowsCodebook(block.product(half)); });

  Tile tile(shared + sub_group_id() * kTileFloats);
  const int64_t matrix = block.batch * args.weight_batch;
  const int access = kDepthLanes * Weights::size(), stride = option::splits() * option::accesses() * access;
  const int lane_start = block.split * option::accesses() * access + depth_lane * Weights::size();
  const auto is_issued = [](int a)
                             XPUNORM_LAMBDA { return a == 0 || (a < option::accesses() && !has_scales()); };
  XPUNORM_NO_UNROLL
  for (int start = 0; start < args.k; start += stride) {
    Weights pieces[Tile::kAccesses][kLaneColumns];
    each_column([&](int j, const ProductArgs& w, int row) {
      repeat<Tile::kAccesses>([&](int a) {
        if (is_issued(a))
          pieces[a][j] = Weights(w, matrix, row, start + lane_start + a * access, args.k, codebooks[j % 2]);
      });
    });
    if (const int ahead = start + lane_start + option::prefetch() * stride;
        option::prefetch() && ahead < args.k) {
      each_column(
          [&](int, const ProductArgs& w, int row) { prefetch(Weights::address(w, matrix, row, ahead)); });
    }
    // A quantised weight has one access of several chunks, and any other has one chunk in each access.
    repeat_inline<Weights::kMostChunks + Tile::kAccesses - 1>([&](int at) {
      const int a = larger(at + 1 - Weights::kMostChunks, 0), chunk = a ? 0 : at;
      if (!is_issued(a) || chunk >= Weights::chunks()) return;
      const int k = start + lane_start + a * access + chunk * kChunk;
      Pack<Chunk, kLaneRows> rows = {};
      each_row([&](int i, int r) {
        const Chunk x = input.source(block.first_row + r, k);
        squares[i] += dot(x, x);
        rows[i] = input.weighted(scales.come_first() ? x * rstds[i] : x, k);
      });
      tile.multiply(rows, pieces[a], chunk);
    });
  }

  each_row([&](int i, int r) {
    if (!scales.come_last()) return;
    const float total = reduce_lanes(squares[i], kDepthLanes);
    if (depth_lane == 0 && block.across == 0) scales.note_squares(r, total);
  });
  const Sums sums(shared, option::rows(), block);
  tile.unload(block, sums);
  scales.finish_block(sums);
}

}  // namespace xpunorm
