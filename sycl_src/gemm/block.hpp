// The part of a GEMM's result that one work-group makes, and a sub-group's place in it.
#pragma once

#include "common/memory.hpp"

namespace xpunorm {

using Chunk = Pack<float, kChunk>;
using Quad = uint32_t __attribute__((ext_vector_type(4), may_alias));  // one 16-byte access

XPUNORM_INLINE Quad narrow(Type element, const Chunk& x) {
  Quad words;
  repeat<kChunk / 2>([&](int i) { words[i] = pack_pair(element, x[2 * i], x[2 * i + 1]); });
  return words;
}

// A work-group's sub-groups lie option::across() along the columns, option::down() along the rows and
// option::splits() along K. Each has a tile of option::rows() x option::columns().
//
// The block's columns are two halves, and each tile has a share of both. With a gate, the halves are the same
// columns of the two weights. Otherwise the second goes on where the first ends.
class Block {
  ProductArgs first_, second_;

 public:
  const int rows = option::rows() * option::down(), columns = option::columns() * option::across();
  const int outputs = option::gated() ? columns / 2 : columns;  // in each row
  const int sub_groups = option::across() * option::down() * option::splits();
  const int across = uint32_t(sub_group_id()) % option::across();
  const int down = option::down() == 1 ? 0 : uint32_t(sub_group_id()) / option::across();
  const int split = option::splits() == 1 ? 0 : uint32_t(sub_group_id()) / option::across();
  int batch, first_row, first_column;
  uint32_t number;  // this block's index among the args.tiles that have these rows

  // Columns vary fastest, so that work-groups that run together share their input rows in cache. Each weight
  // begins a new block.
  XPUNORM_INLINE explicit Block(const GemmArgs& args) : first_(args.products[0]), second_(args.products[1]) {
    const uint32_t row_blocks = divide_up(args.m, rows), above = group_id() / uint32_t(args.tiles);
    batch = option::batched() ? above / row_blocks : 0;
    first_row = (above - batch * row_blocks) * rows;
    int in_weight = number = group_id() - above * args.tiles;
    repeat<kMaxWeights - 1>([&](int i) {
      if (option::gated() || i + 1 >= option::weights()) return;
      const int blocks = divide_up(first_.n, outputs);
      const bool past = in_weight >= blocks;
      in_weight -= past ? blocks : 0;
      first_ = pick(past, first_, args.products[i + 1]);
    });
    first_column = in_weight * outputs;
  }

  XPUNORM_INLINE ProductArgs product(int half) const {
    return pick(half && option::gated(), first_, second_);
  }

  // These say where this sub-group's share of a half begins: among the block's columns, and among its
  // weight's rows.
  XPUNORM_INLINE int tile_column(int half) const { return (half * columns + across * option::columns()) / 2; }
  XPUNORM_INLINE int weight_row(int half) const {
    return first_column + tile_column(option::gated() ? 0 : half);
  }
};

}  // namespace xpunorm
