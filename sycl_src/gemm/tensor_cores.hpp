// The two tiles on NVIDIA's matrix engine.
//
// joint_matrix hides which lane holds which element, so it would send every operand through local memory.
// With the instruction itself, a lane passes on the 16 bytes that it read: eight runs of four lanes each have
// a row, and the order along K does not matter as long as both operands agree on it.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/input.hpp"
#include "gemm/nvidia.hpp"
#include "gemm/weight.hpp"

namespace xpunorm {

// The sums of 16 rows and 8 columns. A lane has part of row lane_row(), and of the eighth row after it.
template <Type Element>
class Fragment {
  Pack<float, 4> sums_ = {};

 public:
  static XPUNORM_INLINE int lane_row() { return uint32_t(sub_group_lane()) / 4; }
  static XPUNORM_INLINE int lane_quad() { return uint32_t(sub_group_lane()) % 4; }

  XPUNORM_INLINE void add(Quad rows, uint32_t weight0, uint32_t weight1) {
    multiply_16x8x16<Element>(sums_, rows, weight0, weight1);
  }

  XPUNORM_INLINE void unload(Local<float>* first, int pitch, int rows) const {
    repeat<4>([&](int i) {
      if (i / 2 * 8 < rows) first[(lane_row() + i / 2 * 8) * pitch + 2 * lane_quad() + i % 2] = sums_[i];
    });
  }
};

template <Type Element, int Columns, int Accesses>
class FewRowsTile {
  Fragment<Element> fragments_[Columns / 8];

 public:
  static constexpr Type kElement = Element;
  static constexpr int kRows = 16, kColumns = Columns, kAccesses = Accesses, kDepthLanes = 4, kScratch = 0;

  XPUNORM_INLINE explicit FewRowsTile(Local<float>*) {}

  template <class Weights>
  XPUNORM_INLINE void multiply(const Pack<Chunk, 2>& rows, const Weights* pieces, int chunk) {
    const Quad upper = narrow(Element, rows[0]), lower = narrow(Element, rows[1]);
    repeat<Columns / 8>([&](int j) {
      if (8 * j >= option::columns()) return;
      const Quad weight = pieces[j].narrowed(Element, chunk);
      repeat<2>([&](int i) {
        const Quad both = {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]};
        fragments_[j].add(both, weight[2 * i], weight[2 * i + 1]);
      });
    });
  }

  XPUNORM_INLINE void unload(const Block& block, const Sums& sums) const {
    repeat<Columns / 8>([&](int j) {
      Local<float>* const first = sums.at(block.split, 0, block.tile_column(j % 2) + j / 2 * 8);
      if (8 * j < option::columns()) fragments_[j].unload(first, sums.pitch, option::rows());
    });
  }
};

// A work-group has four of these tiles down and two across. Both operands are copied to local memory, two
// iterations of the K loop ahead.
template <Type Element, int Rows, int Columns, int SubGroups>
class ManyRowsTile {
  using Part = Fragment<Element>;
  static constexpr int kStages = 3, kRowQuads = kEngineDepth / kChunk;
  static constexpr int kBurst = 128;  // the elements of a row that a copy brings into the cache
  // copies that each work-item makes for one stage
  static constexpr int kItems = SubGroups * kSubGroup, kCopies = 4;
  static constexpr int kCopyRows = kItems / kRowQuads, kStageQuads = kCopies * kItems;
  static_assert(SubGroups == 8 && 4 * Rows == 2 * kCopyRows && Columns == kCopyRows);

  Part fragments_[Rows / 16][Columns / 8];

  // Returns where a row's quad lies in a stage. The swizzle puts the same quad of eight rows in different
  // banks.
  static XPUNORM_INLINE uint32_t place(uint32_t row, uint32_t quad) {
    return row * kRowQuads + (quad ^ row / 2 % kRowQuads);
  }

  // Prefetches the residual, for whose rows the epilogue would otherwise wait in turn. Asking earlier, or for
  // more of each row, holds up the main loop's own reads.
  static XPUNORM_INLINE void fetch_residual(const GemmArgs& args, const Block& block, int block_row) {
    const int row = smaller<int>(block_row + uint32_t(local_id()) / 2, args.m - 1);
    const int64_t start = block.batch * args.output_residual_batch + row * args.output_residual_pitch;
    repeat<2>([&](int i) {
      const int column = block.first_column + uint32_t(local_id()) % 2 * Columns + i * (Columns / 2);
      Operand<float, 1>{type::output_residual(), args.output_residual, start}.prefetch_at(
          smaller(column, block.product(0).n - 1));
    });
  }

 public:
  static constexpr int kRows = Rows, kPassRows = 16, kPadding = kSumPadding,
                       kLocalFloats = kStages * kStageQuads * 4;

  XPUNORM_INLINE void multiply(const GemmArgs& args, const Block& block, int block_row, int tile_row,
                               Local<float>* shared) {
    const Input<true> input(args, block);

    // A stage has the input's rows, and then each half's rows of its weight.
    Local<Quad>* const stages = (Local<Quad>*)shared;
    const int copy_row = uint32_t(local_id()) / kRowQuads;
    const auto sources = generate<kCopies>([&](int i) {
      const ProductArgs w = block.product(i % 2);
      const int row =
          smaller(block.first_column + (option::gated() ? 0 : i % 2 * kCopyRows) + copy_row, w.n - 1);
      Global<uint16_t>* const start =
          i < 2 ? global<uint16_t>(args.input) + input.start(block_row + i * kCopyRows + copy_row)
                : global<uint16_t>(w.weight) + block.batch * args.weight_batch + row * w.pitch;
      return start + Part::lane_quad() * kChunk;
    });
    const auto copy = [&](int stage, int k) XPUNORM_LAMBDA {
      Local<Quad>* const target = stages + stage * kStageQuads + place(copy_row, Part::lane_quad());
      if (k < args.k) repeat<kCopies>([&](int i) { start_copy(target + i * kItems, sources[i] + k); });
      close_copies();
    };
    repeat<kStages - 1>([&](int stage) { copy(stage, stage * kEngineDepth); });

    const uint32_t lane = sub_group_lane(), input_row = tile_row - block_row + lane % 16;
    const uint32_t weight_row = 2 * kCopyRows + block.across * (Columns / 2) + lane % 8 + lane / 16 * 8;
    XPUNORM_NO_UNROLL
    for (int k = 0, stage = 0; k < args.k; k += kEngineDepth, stage = stage == kStages - 1 ? 0 : stage + 1) {
      await_copies<kStages - 2>();
      barrier();  // which also ends the reads of the stage that is now filled again
      copy(stage == 0 ? kStages - 1 : stage - 1, k + (kStages - 1) * kEngineDepth);
      if (option::prefetch() && k % kBurst == 0) {
        repeat<4>([&](int i) {  // a prefetch brings 32 bytes
          const int ahead = k + option::prefetch() * kBurst + Part::lane_quad() * 3 * kChunk + i % 2 * 16;
          if (ahead + Part::lane_quad() * kChunk < args.k) prefetch((Global<char>*)(sources[i / 2] + ahead));
        });
      }
      repeat<kEngineDepth / 16>([&](int step) {
        Local<Quad>* const inputs = stages + stage * kStageQuads + place(input_row, 2 * step + lane / 16);
        Local<Quad>* const weights =
            stages + stage * kStageQuads + place(weight_row, 2 * step + lane / 8 % 2);
        const auto rows =
            generate<Rows / 16>([&](int i) { return load_matrices(inputs + 16 * i * kRowQuads); });
        repeat<Columns / 16>([&](int pair) {
          const Quad two = load_matrices(weights + (pair % 2 * kCopyRows + pair / 2 * 16) * kRowQuads);
          repeat<Rows / 16 * 2>([&](int at) {
            const int i = at / 2, j = at % 2;
            fragments_[i][pair % 2 + (pair / 2 * 2 + j) * 2].add(rows[i], two[2 * j], two[2 * j + 1]);
          });
        });
      });
    }
    fetch_residual(args, block, block_row);
  }

  XPUNORM_INLINE void unload(int pass, const Block& block, const Sums& sums) const {
    repeat<Columns / 8>([&](int j) {
      Local<float>* const first = sums.at(0, block.down * kPassRows, block.tile_column(j % 2) + j / 2 * 8);
      fragments_[pass][j].unload(first, sums.pitch, kPassRows);
    });
  }
};

}  // namespace xpunorm
