// The main loop for many rows, on the matrix engine. The input and the weights have one 16-bit type.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/input.hpp"
#if XPUNORM_SUB_GROUP == 32
#include "gemm/tensor_cores.hpp"
#elif XPUNORM_SUB_GROUP == 16
#include "gemm/xe2.hpp"
#else
#include "gemm/xmx.hpp"
#endif

namespace xpunorm {

// The tile runs the loop over K, on the operands as they are stored. If there is a norm before the product,
// its weight has already been multiplied into the GEMM's, and the epilogue takes rstd from the input, which
// is then still in cache.
template <class Tile, int LocalBytes>
XPUNORM_INLINE void many_rows(const GemmArgs& args) {
  static_assert(Tile::kLocalFloats * sizeof(float) == LocalBytes);
  Local<float>* const shared = local_array<float, Tile::kLocalFloats>();
  const Block block(args);
  const Input<true> input(args, block);
  // A block that would pass the last row moves up, as far as there are rows. A tile does so for the rest.
  const int first_row = larger(smaller(block.first_row, args.m - block.rows), 0);
  const auto tile_row = [&](int down) XPUNORM_LAMBDA {
    return smaller(first_row + down * Tile::kRows, args.m - Tile::kRows);
  };

  Tile tile;
  tile.multiply(args, block, first_row, tile_row(block.down), shared);

  const Sums sums(shared, Tile::kPassRows * option::down(), block, Tile::kPadding);
  repeat_inline<Tile::kRows / Tile::kPassRows>([&](int pass) {
    barrier();
    tile.unload(pass, block, sums);
    barrier();
    const auto row_of = [&](int r) XPUNORM_LAMBDA {
      const int down = uint32_t(r) / Tile::kPassRows;
      const int row = tile_row(down) + pass * Tile::kPassRows + uint32_t(r) % Tile::kPassRows;
      return row >= larger(block.first_row, first_row + down * Tile::kRows) ? row : -1;
    };
    finish(args, block, sums, row_of, [&](int r) XPUNORM_LAMBDA {
      return option::input_norm() ? input.measured(larger(row_of(r), 0), option::lanes()) : args.alpha;
    });
  });
}

}  // namespace xpunorm
