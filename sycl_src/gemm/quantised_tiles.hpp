// The two tiles of gemm/quantised.hpp: in ordinary arithmetic, and on Intel's matrix engine.
#pragma once

#include "gemm/dpas.hpp"
#include "gemm/weight.hpp"

namespace xpunorm {

using LinePiece = Piece<true, LocalCodebook>;
using Line = Pack<LinePiece, kLinePieces>;  // 64 bytes of one row of a weight

XPUNORM_INLINE int line_depth() { return kLinePieces * LinePiece::size(); }

// Whether a scale may change at that offset in a line. With groups of 96, it may at each multiple of 32.
XPUNORM_INLINE bool begins_run(int offset) {
  const int both = option::group() | line_depth();
  return offset % (both & -both) == 0;
}

// A stretch is 32 elements along K, which the engine takes in two steps. The input's lie in 16 slots of two
// neighbours, which are dealt out to the lanes. Step 0 takes the first of each slot, and step 1 the second.
inline constexpr int kStretch = 2 * kDpasDepth, kLaneSlots = kDpasDepth / kSubGroup;
using Stretch = Pack<Pack<float, 2>, kLaneSlots>;

// The order of the slots is that in which 4-bit values are cheapest to unpack: one shift of a word brings out
// two that lie four apart, such as 0 and 4, and the engine takes a word for two neighbouring slots.
XPUNORM_INLINE int first_in_slot(uint32_t slot) { return slot % 8 * 4 + slot / 8 * 2; }
XPUNORM_INLINE int slot_of(uint32_t element) { return element / 4 + element / 2 % 2 * 8; }

template <int Rows, class Visit>
XPUNORM_INLINE void each_row(Visit visit) {
  repeat<Rows>([&](int r) {
    if (r < option::rows()) [[clang::always_inline]]
      visit(r);
  });
}

// Some elements of a weight, which stand for `values * scale`.
struct Unpacked {
  Chunk values;
  float scale;
};

// Unpacks one of the four chunks of a line's stretch number `at`.
XPUNORM_INLINE Unpacked unpacked(const Line& line, int at, int chunk) {
  if (at >= 2 || is_packed()) return {line[at].values(chunk), line[at].scale()};
  const LinePiece& piece = line[2 * at + chunk / 2];
  return {piece.values(chunk % 2), piece.scale()};
}

template <int Rows>
class QuantisedPlainTile {
  Pack<Pack<float, Rows>, 2> totals_ = {};

 public:
  static constexpr Type kElement = Type::float32;
  static constexpr int kRows = Rows, kOwnRows = Rows;
  using Prepared = Pack<Stretch, Rows>;

  XPUNORM_INLINE explicit QuantisedPlainTile(const GemmArgs&) {}

  static XPUNORM_INLINE Prepared prepared(const Prepared& rows) { return rows; }

  XPUNORM_INLINE void multiply(const Pack<Prepared, 1>& rows, const Pack<Line, 2>& lines, int at) {
    repeat_inline<kStretch / kChunk>([&](int chunk) {
      const auto weights = generate<2>([&](int half) { return unpacked(lines[half], at, chunk); });
      each_row<Rows>([&](int r) {
        const Chunk x = generate<kChunk>([&](int i) {
          const int slot = slot_of(chunk * kChunk + i);
          return sycl::group_broadcast(sub_group(), rows[0][r][slot % kLaneSlots][i % 2], slot / kLaneSlots);
        });
        repeat<2>([&](int half) { totals_[half][r] += dot(x, weights[half].values) * weights[half].scale; });
      });
    });
  }

  XPUNORM_INLINE float total(int half, int r) const { return totals_[half][r]; }
};

// The input is the engine's left operand, and the weight its right one, of which a lane holds a column.
//
// Whole 4-bit codes reach the engine biased and unscaled, at one instruction each. At the end of each run
// that shares a scale, the sums are put right with the sum of that run's inputs, which is its product with
// ones. Any other weight is dequantised in float32, and rounded.
template <Type Element, int Rows>
class QuantisedEngineTile {
 public:
  static constexpr Type kElement = Element;
  static constexpr int kRows = Rows, kOwnRows = kDpasRows;
  using Prepared = Pack<LeftFragment, 2>;  // eight rows of a stretch, for each step

 private:
  static constexpr int kDown = Rows / kDpasRows;
  using Totals = Pack<TotalFragment, kDown>;
  using Lefts = Pack<Prepared, kDown>;

  Totals totals_[2], biased_[2], inputs_;
  RightFragment ones_;

  // On Arc A, the sums of four runs of sixteen rows would not fit the registers.
  static XPUNORM_INLINE bool takes_codes() {
    const bool would_spill = kSubGroup == 8 && option::rows() > kDpasRows && begins_run(kStretch);
    return is_packed() && !has_codebook() && !would_spill;
  }

  template <class Visit>
  static XPUNORM_INLINE void each_fragment(Visit visit) {
    repeat_inline<kDown>([&](int i) {
      if (i * kDpasRows < option::rows()) [[clang::always_inline]]
        visit(i);
    });
  }

  static XPUNORM_INLINE void add(Totals& totals, const Lefts& left, int step, RightFragment right) {
    each_fragment([&](int i) { totals[i] = dpas<Element>(left[i][step], right, totals[i]); });
  }

  // Gives what `biased_nibble` does, in 16 bits, for two values at a time.
  static XPUNORM_INLINE RightFragment biased_codes(const LinePiece& piece, int step) {
    constexpr int kPlace = Element == Type::float16 ? 6 : 3;  // of a nibble just below the exponent
    constexpr uint32_t kBias = Element == Type::float16 ? 0x4800 : 0x4100, kBothHalves = 0x10001;
    RightFragment right;
    repeat_inline<kDpasDepth / 2>([&](int i) {
      const int place = 4 * nibble_of(i / 4 * 2 + step);
      const uint32_t word = piece.word(i % 4);
      const uint32_t moved = place > kPlace ? word >> (place - kPlace) : word << (kPlace - place);
      right[i] = (moved & (15 << kPlace) * kBothHalves) | kBias * kBothHalves;
    });
    return right;
  }

  XPUNORM_INLINE void multiply_codes(const Lefts& left, const Pack<Line, 2>& lines, int at) {
    if (begins_run(at * kStretch)) {
      repeat_inline<kDown>([&](int i) { inputs_[i] = biased_[0][i] = biased_[1][i] = 0; });
    }
    repeat_inline<2>([&](int step) {
      add(inputs_, left, step, ones_);
      repeat_inline<2>(
          [&](int half) { add(biased_[half], left, step, biased_codes(lines[half][at], step)); });
    });
    if (!begins_run((at + 1) * kStretch)) return;
    repeat_inline<2 * Rows>([&](int place) {
      const int half = place / Rows, r = place % Rows, i = r / kDpasRows, j = r % kDpasRows;
      const Quantisation& group = lines[half][at].group();
      if (r < option::rows())
        totals_[half][i][j] += (biased_[half][i][j] - group.nibble_offset() * inputs_[i][j]) * group.scale;
    });
  }

 public:
  XPUNORM_INLINE explicit QuantisedEngineTile(const GemmArgs& args) {
    // The condition always holds. If the compiler knew that, it would fill these registers again for each
    // use.
    ones_ = sub_group_lane() <= args.k ? (Element == Type::float16 ? 0x3c003c00 : 0x3f803f80) : 0;
    repeat_inline<kDown>(
        [&](int i) { totals_[0][i] = totals_[1][i] = inputs_[i] = biased_[0][i] = biased_[1][i] = 0; });
  }

  static XPUNORM_INLINE Prepared prepared(const Pack<Stretch, kOwnRows>& rows) {
    Prepared left;
    repeat_inline<2 * kOwnRows>([&](int place) {
      const int step = place / kOwnRows, r = place % kOwnRows;
      const float low = rows[r][0][step], high = rows[r][kLaneSlots - 1][step];
      left[step][r] = kLaneSlots == 1 ? narrowed<Element>(low) : narrowed<Element>(low, high);
    });
    return left;
  }

  XPUNORM_INLINE void multiply(const Lefts& left, const Pack<Line, 2>& lines, int at) {
    if (takes_codes()) return multiply_codes(left, lines, at);
    repeat_inline<2>([&](int half) {
      RightFragment right[2];
      repeat_inline<kStretch / kChunk>([&](int chunk) {
        const Unpacked part = unpacked(lines[half], at, chunk);
        const Chunk w = part.values * part.scale;
        repeat_inline<kChunk / 2>([&](int i) {
          right[i % 2][slot_of(chunk * kChunk + i) / 2] = narrowed<Element>(w[i], w[i + 4]);
        });
      });
      repeat_inline<2>([&](int step) { add(totals_[half], left, step, right[step]); });
    });
  }

  XPUNORM_INLINE float total(int half, int r) const {
    return sycl::bit_cast<Pack<float, Rows>>(totals_[half])[r];
  }
};

}  // namespace xpunorm
