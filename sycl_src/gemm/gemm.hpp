// A GEMM with an RMSNorm before it, after it, or neither, over either kind of tile.
//
// The input passes through local memory, which is where it meets the norm's weight and where its
// squares are summed. The tile reads the weight, as it is stored.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/matrix_tile.hpp"
#include "gemm/plain_tile.hpp"

namespace xpunorm {

template <class Tile>
XPUNORM_INLINE void prefetch_weight(const Product& b, int column, int k, int depth) {
  constexpr int kStep = 16, kPerRow = Tile::kDepth / kStep;  // 32 bytes of a 16-bit weight
  XPUNORM_NO_UNROLL
  for (int piece = sub_group_lane(); piece < Tile::kColumns * kPerRow; piece += kSubGroup) {
    const int n = column + piece / kPerRow, at = k + piece % kPerRow * kStep;
    if (n < b.n && at < depth)
      Operand<float, 1>{type::weight0(), b.weight, b.start + n * b.pitch}.fetch_soon(at);
  }
}

// A work-group's sub-groups lie `Across` along the columns and `Splits` along K. `LocalBytes` is the
// local memory that the planner counts on.
template <class Tile, int Across, int Splits, int LocalBytes>
XPUNORM_INLINE void gemm(const GemmArgs& args) {
  using Staged = typename Tile::Staged;
  constexpr int kRows = Tile::kRows, kColumns = Tile::kColumns * Across, kDepth = Tile::kDepth * Splits;
  constexpr int kSubGroups = Across * Splits, kItems = kSubGroups * kSubGroup;
  constexpr int kRowChunks = kDepth / kChunk, kChunks = kRows * kRowChunks,
                kPerItem = (kChunks - 1) / kItems + 1;
  constexpr int kPitch = kDepth + kChunk;  // padded, so that rows start in different banks
  constexpr int kSplitPitch = Tile::kPassRows * kColumns;
  constexpr int kStagedFloats =
      (kRows * kPitch + kSubGroups * Tile::kScratch) * sizeof(Staged) / sizeof(float);
  constexpr int kSharedFloats = std::max(kStagedFloats, Splits * kSplitPitch);

  static_assert((kSharedFloats + kChunks + kRows) * sizeof(float) == LocalBytes);

  // The staged input and the accumulators use the same memory, one after the other.
  Local<float>* shared = local_array<float, kSharedFloats + kChunks + kRows>();
  Local<Staged>* staged = (Local<Staged>*)shared;
  Local<Staged>* scratch = staged + kRows * kPitch + sub_group_id() * Tile::kScratch;
  Local<float>*chunk_squares = shared + kSharedFloats, *early_rstd = chunk_squares + kChunks;

  // Columns vary fastest, so that work-groups that run together share their input rows in cache.
  const uint32_t row_tiles = divide_up(args.m, kRows), column_tiles = args.tiles;
  const int batch = group_id() / column_tiles / row_tiles;
  const int first_row = group_id() / column_tiles % row_tiles * kRows;
  const Product product(args, batch, group_id() % column_tiles, kColumns);
  const int across = sub_group_id() % Across, split = sub_group_id() / Across;
  const int column = product.first_column + across * Tile::kColumns;
  const auto input_row = [&](int r) XPUNORM_LAMBDA {
    return batch * args.input_batch + smaller(first_row + r, args.m - 1) * args.input_pitch;
  };
  const auto input_rstd = [&](int r, float lane_total) XPUNORM_LAMBDA {
    return rstd_of(lane_total, args.k, args.eps,
                   [&](float scale) { return input_squares(args, input_row(r), scale); });
  };

  // In float16, input * weight overflows for large rows and vanishes for small ones, where the
  // normalised value does neither. So there, rstd is taken first and applied before the rounding.
  const bool normalise_early = Tile::kNarrowRange && option::norm_first();
  if (normalise_early) {
    XPUNORM_NO_UNROLL
    for (int r = sub_group_id(); r < kRows; r += kSubGroups) {
      const float rstd = input_rstd(r, input_squares(args, input_row(r), 1));
      if (sub_group_lane() == 0) early_rstd[r] = rstd;
    }
  }

  Tile tile;
  tile.fetch(product, column, split * Tile::kDepth, args.k);
  Pack<float, kPerItem> squares = {};
  XPUNORM_NO_UNROLL
  for (int k = -option::prefetch() * kDepth; k < args.k; k += kDepth) {
    const int own_k = k + split * Tile::kDepth;
    if (option::prefetch())
      prefetch_weight<Tile>(product, column, own_k + option::prefetch() * kDepth, args.k);
    if (k < 0) continue;
    barrier();
    repeat<kPerItem>([&](int i) {
      const uint32_t chunk = local_id() + i * kItems;
      if (kChunks % kItems && chunk >= kChunks) return;
      const int r = chunk / kRowChunks, offset = chunk % kRowChunks * kChunk;
      Chunk x = read_input(args, input_row(r), k + offset);
      if (option::norm_first()) {
        squares[i] += dot(x, x);
        if (normalise_early) x = x * early_rstd[r];
        if (type::norm_weight() != Type::absent) {
          x = x *
              (read_chunk(type::norm_weight(), args.norm_weight, 0, k + offset, args.k) + args.weight_offset);
        }
      }
      Tile::stage(staged + r * kPitch + offset, x);
    });
    tile.commit(scratch);
    if (k + kDepth < args.k) tile.fetch(product, column, own_k + kDepth, args.k);
    barrier();
    tile.accumulate(staged + split * Tile::kDepth, kPitch, scratch, product, column, own_k, args.k);
  }
  repeat<kPerItem>([&](int i) {
    if (local_id() + i * kItems < kChunks) chunk_squares[local_id() + i * kItems] = squares[i];
  });

  XPUNORM_NO_UNROLL
  for (int pass = 0; pass * Tile::kPassRows < smaller(kRows, args.m - first_row); ++pass) {
    barrier();
    tile.unload(pass, shared + split * kSplitPitch + across * Tile::kColumns, kColumns);
    barrier();
    XPUNORM_NO_UNROLL
    for (int within = sub_group_id(); within < Tile::kPassRows; within += kSubGroups) {
      const int r = pass * Tile::kPassRows + within;
      if (first_row + r >= args.m) break;
      float scale = args.alpha;
      if (option::norm_first() && !normalise_early) {
        float total = 0;
        for (int c = sub_group_lane(); c < kRowChunks; c += kSubGroup)
          total += chunk_squares[r * kRowChunks + c];
        scale = input_rstd(r, total);
      }
      finish_row<kColumns, Splits, kSplitPitch>(args, product, batch, first_row + r,
                                                shared + within * kColumns, scale);
    }
  }
}

}  // namespace xpunorm
