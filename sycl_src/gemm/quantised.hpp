// The main loop for decoding with a quantised weight on Intel GPUs, where the issue of instructions would
// bound the loop of gemm/few_rows.hpp.
//
// A lane has one column of the result in each half of the tile, and reads a cache line of that row of the
// weight at a time. So a scale is one value to a lane, and no sum crosses lanes. Each element of the input is
// read and prepared once in a work-group, whose sub-groups split K. With more than eight rows, that would
// still cost more than the weight does. Two sub-groups then lie along the columns, and each prepares eight
// rows for both.
#pragma once

#include "gemm/quantised_tiles.hpp"
#include "gemm/row_scales.hpp"

namespace xpunorm {

// Reads the line of a row that begins at element `k`. Pieces that are sure to share a scale read it once.
XPUNORM_INLINE Line read_line(const ProductArgs& w, int row, int k, int depth, LocalCodebook codebook) {
  using TwoQuads = uint32_t __attribute__((ext_vector_type(8), aligned(sizeof(Quad))));
  Line line;
  Quantisation group;
  repeat_inline<kLinePieces>([&](int i) {
    const int offset = i * LinePiece::size();
    const int at = option::exact() ? k + offset : smaller(k + offset, depth - LinePiece::size());
    if (begins_run(offset)) group = Quantisation(w, row, at);
    if (option::exact()) {
      const TwoQuads both = ((Global<TwoQuads>*)LinePiece::address(w, 0, row, k))[i / 2];
      line[i] = LinePiece(i % 2 ? both.hi : both.lo, group, codebook);
    } else {
      line[i] = LinePiece(read_once<Quad>(LinePiece::address(w, 0, row, at)), group, codebook);
    }
  });
  return line;
}

// Calls visit(at) for each stretch of a line.
template <class Visit>
XPUNORM_INLINE void each_stretch(Visit visit) {
  repeat_inline<kLinePieces>([&](int at) {
    if (at * kStretch < line_depth()) [[clang::always_inline]]
      visit(at);
  });
}

// The local memory in which the sub-groups of one split hand each other the rows that they have prepared.
template <class Prepared>
struct Exchange {
  static constexpr int kQuads = sizeof(Prepared) / sizeof(Quad);
  static constexpr int kFloats = kLinePieces * kQuads * kSubGroup * 4;  // for each sub-group
  Local<float>* const memory;

  XPUNORM_INLINE Local<Quad>* place(int owner, int at, int quad) const {
    return (Local<Quad>*)(memory + owner * kFloats) + (at * kQuads + quad) * kSubGroup + sub_group_lane();
  }

  XPUNORM_INLINE void put(int owner, int at, const Prepared& rows) const {
    const auto quads = sycl::bit_cast<Pack<Quad, kQuads>>(rows);
    repeat_inline<kQuads>([&](int i) { *place(owner, at, i) = quads[i]; });
  }

  XPUNORM_INLINE Prepared get(int owner, int at) const {
    return sycl::bit_cast<Prepared>(generate<kQuads>([&](int i) { return Quad(*place(owner, at, i)); }));
  }
};

// `LocalBytes` is the local memory that the planner counts on.
template <class Tile, int SubGroups, int LocalBytes>
XPUNORM_INLINE void quantised(const GemmArgs& args) {
  using Source = Input<true, Tile::kElement != Type::float32>;
  using Prepared = typename Tile::Prepared;
  constexpr int kRows = Tile::kRows, kOwnRows = Tile::kOwnRows, kSharers = kRows / kOwnRows;
  constexpr int kSumFloats = kRows * (2 * kSubGroup + kSumPadding);
  constexpr int kSharedFloats = kSharers > 1 ? Exchange<Prepared>::kFloats : 0;
  static_assert((SubGroups * (std::max(kSumFloats, kSharedFloats) + kRows) + 2 * kCodebookSize) *
                    sizeof(float) ==
                LocalBytes);
  Local<float>* const copies = local_array<float, LocalBytes / sizeof(float)>();
  Local<float>* const row_values = copies + 2 * kCodebookSize;
  Local<float>* const shared = row_values + SubGroups * kRows;  // the prepared rows, and at the end the sums

  const Block block(args);
  const Source input(args, block);
  const int lane = sub_group_lane();
  const bool shares = kSharers > 1 && option::rows() > kOwnRows;
  const int first_own = shares ? block.across * kOwnRows : 0;
  const auto codebooks = generate<2>(
      [&](int half) { return LocalCodebook(block.product(half), copies + half * kCodebookSize); });
  if (has_codebook()) barrier();
  const auto weight_row = [&](int half) XPUNORM_LAMBDA {
    return smaller(block.weight_row(half) + lane, block.product(half).n - 1);
  };

  const RowScales<Tile::kElement, Source, kRows> scales(args, block, input, row_values);
  Pack<float, kOwnRows> rstds = {}, squares = {};
  each_row<kOwnRows>([&](int r) { rstds[r] = scales.first(first_own + r); });
  const auto prepare = [&](int start) XPUNORM_LAMBDA {
    Pack<Stretch, kOwnRows> rows = {};
    repeat<kLaneSlots>([&](int i) {
      const int k = start + first_in_slot(lane * kLaneSlots + i);
      each_row<kOwnRows>([&](int r) {
        const auto x = input.template source<2>(block.first_row + first_own + r, k);
        squares[r] = x[1] * x[1] + (x[0] * x[0] + squares[r]);
        rows[r][i] = input.weighted(scales.come_first() ? x * rstds[r] : x, k);
      });
    });
    return Tile::prepared(rows);
  };

  Tile tile(args);
  const Exchange<Prepared> exchange{shared + block.split * kSharers * kSharedFloats};
  const int stride = option::splits() * line_depth();
  XPUNORM_NO_UNROLL
  for (int first = 0; first < args.k; first += stride) {
    const int start = first + block.split * line_depth();
    Pack<Line, 2> lines;
    repeat_inline<2>([&](int half) {
      const ProductArgs w = block.product(half);
      lines[half] = read_line(w, weight_row(half), start, args.k, codebooks[half]);
      if (const int ahead = start + option::prefetch() * stride; option::prefetch() && ahead < args.k)
        prefetch(LinePiece::address(w, 0, weight_row(half), ahead));
    });
    if (shares) {
      each_stretch([&](int at) { exchange.put(block.across, at, prepare(start + at * kStretch)); });
      barrier();
    }
    each_stretch([&](int at) {
      const auto rows = shares ? generate<kSharers>([&](int i) { return exchange.get(i, at); })
                               : filled<kSharers>(prepare(start + at * kStretch));
      tile.multiply(rows, lines, at);
    });
    if (shares) barrier();
  }

  each_row<kOwnRows>([&](int r) {
    scales.note_squares(first_own + r, sycl::reduce_over_group(sub_group(), squares[r], sycl::plus<>()));
  });
  const Sums sums(shared, option::rows(), block);
  each_row<kRows>([&](int r) {
    repeat<2>(
        [&](int half) { *sums.at(block.split, r, block.tile_column(half) + lane) = tile.total(half, r); });
  });
  scales.finish_block(sums);
}

}  // namespace xpunorm
