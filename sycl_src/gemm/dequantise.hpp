// A dense copy of a weight: of a quantised one for the vendor's GEMM, or times a norm's weight for the loop
// for many rows. Each work-item takes one piece.
#pragma once

#include "gemm/weight.hpp"

namespace xpunorm {

template <bool kAligned>
XPUNORM_INLINE void dequantise(const DequantiseArgs& args) {
  using Weights = Piece<kAligned>;
  const uint32_t at = group_id() * option::lanes() + local_id(), pieces = divide_up(args.k, Weights::size());
  const int row = at / pieces, first = at % pieces * Weights::size();
  if (row >= args.product.n) return;
  const Weights piece(args.product, 0, row, first, args.k, GlobalCodebook(args.product));
  repeat<Weights::kMostChunks>([&](int chunk) {
    if (chunk >= Weights::chunks()) return;
    Chunk w = piece.values(chunk) * piece.scale();
    if (kAligned && !chunk && type::norm_weight() != Type::absent)
      w = w * (load<float, kChunk>(type::norm_weight(), args.norm_weight, first) + args.weight_offset);
    const int64_t index = int64_t(row) * args.k + first + chunk * kChunk;
    if constexpr (kAligned) {
      store(type::out(), args.product.out, index, w);
    } else {
      repeat<kChunk>([&](int i) {
        if (first + i < args.k) store(type::out(), args.product.out, index + i, Pack<float, 1>{w[i]});
      });
    }
  });
}

}  // namespace xpunorm
