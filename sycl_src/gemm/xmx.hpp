// The tiles that reach Intel's matrix engines, XMX and AMX, through joint_matrix.
//
// Neither touches a joint_matrix's own elements: Intel's GPU compiler (26.27) drops such accesses, or crashes
// on them.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/input.hpp"
#include "gemm/weight.hpp"

namespace xpunorm {

namespace matrix = sycl::ext::oneapi::experimental::matrix;

// The engine's shape is 8x8x16 on Arc A, and 8x16x16 on Xe2 and Max.
template <Type Element, matrix::layout RightLayout>
struct Engine {
  static_assert(Element == Type::bfloat16 || Element == Type::float16);
  static constexpr int kM = 8, kN = kSubGroup, kK = 16;
  using T = std::conditional_t<Element == Type::float16, sycl::half, sycl::ext::oneapi::bfloat16>;
  using Left = matrix::joint_matrix<sycl::sub_group, T, matrix::use::a, kM, kK, matrix::layout::row_major>;
  using Right = matrix::joint_matrix<sycl::sub_group, T, matrix::use::b, kK, kN, RightLayout>;
  using Total = matrix::joint_matrix<sycl::sub_group, float, matrix::use::accumulator, kM, kN>;

  static XPUNORM_INLINE void store(const Total& total, Local<float>* first, int pitch) {
    joint_matrix_store(sub_group(), total, sycl::decorated_local_ptr<float>(first), pitch,
                       matrix::layout::row_major);
  }
};

// Only a load says which lane of a joint_matrix holds which element. So both operands pass through the
// sub-group's own local memory, after the norm's steps and the weight loader. The weight is the left one.
template <Type Element, int Columns, int Accesses>
class FewRowsTile {
  using E = Engine<Element, matrix::layout::ext_intel_packed>;
  static constexpr int kOtherLanes = kSubGroup / 4, kSteps = kEngineDepth / E::kK, kStepWords = E::kK / 2;
  static constexpr int kTotals = Columns / E::kM;

 public:
  static constexpr Type kElement = Element;
  static constexpr int kRows = E::kN, kColumns = Columns, kAccesses = Accesses, kDepthLanes = 4;
  static constexpr int kScratch = (Columns + kRows) * kEngineDepth / 2;

 private:
  // The two operands in local memory, in words: [step][column][pair] and [step][pair][row]. A step is one
  // instruction's depth along K.
  Local<uint32_t>* const weight_;
  Local<uint32_t>* const input_ = weight_ + Columns * kEngineDepth / 2;
  typename E::Total totals_[kTotals];

 public:
  XPUNORM_INLINE explicit FewRowsTile(Local<float>* scratch) : weight_((Local<uint32_t>*)scratch) {
    repeat_inline<kTotals>([&](int i) { joint_matrix_fill(sub_group(), totals_[i], 0.0f); });
  }

  template <class Weights>
  XPUNORM_INLINE void multiply(const Pack<Chunk, kRows / kOtherLanes>& rows, const Weights* pieces,
                               int chunk) {
    const uint32_t lane = sub_group_lane(), other = lane / 4, step = lane % 4 / 2, pair = lane % 2 * 4;
    sycl::group_barrier(sub_group());
    repeat<Columns / kOtherLanes>([&](int j) {
      const int column = j % 2 * Columns / 2 + j / 2 * kOtherLanes + other;
      *(Local<Quad>*)(weight_ + (step * Columns + column) * kStepWords + pair) =
          pieces[j].narrowed(Element, chunk);
    });
    repeat<kRows / kOtherLanes>([&](int i) {
      const Quad x = narrow(Element, rows[i]);
      repeat<4>(
          [&](int w) { input_[(step * kStepWords + pair + w) * kRows + i * kOtherLanes + other] = x[w]; });
    });
    sycl::group_barrier(sub_group());

    const auto elements = [](Local<uint32_t>* words) XPUNORM_LAMBDA {
      return sycl::decorated_local_ptr<typename E::T>((Local<typename E::T>*)words);
    };
    repeat_inline<kSteps>([&](int s) {
      typename E::Right right;
      joint_matrix_load(sub_group(), right, elements(input_ + s * kStepWords * kRows), 2 * kRows);
      repeat_inline<kTotals>([&](int i) {
        typename E::Left left;
        joint_matrix_load(sub_group(), left, elements(weight_ + (s * Columns + i * E::kM) * kStepWords),
                          E::kK);
        joint_matrix_mad(sub_group(), totals_[i], left, right, totals_[i]);
      });
    });
  }

  // The totals are (column, row), so they are transposed in the scratch, which other sub-groups' sums then
  // overwrite.
  XPUNORM_INLINE void unload(const Block& block, const Sums& sums) const {
    static_assert(Columns * kRows <= kScratch && kRows == kSubGroup);
    Local<float>* const turned = (Local<float>*)weight_;
    sycl::group_barrier(sub_group());
    repeat_inline<kTotals>([&](int i) { E::store(totals_[i], turned + i * E::kM * kRows, kRows); });
    sycl::group_barrier(sub_group());
    const auto own = generate<Columns>([&](int i) { return float(turned[i * kRows + sub_group_lane()]); });
    barrier();
    repeat<Columns>([&](int i) {
      *sums.at(block.split, sub_group_lane(), block.tile_column(i / (Columns / 2)) + i % (Columns / 2)) =
          own[i];
    });
  }
};

// The tile for many rows on Arc A, which has no 2D block loads. Both operands go from global memory straight
// to registers. The weight is read where it lies, as a column-major right operand.
template <Type Element, int Rows, int Columns, int SubGroups>
class ManyRowsTile {
  using E = Engine<Element, matrix::layout::col_major>;
  using T = typename E::T;
  static constexpr int kDown = Rows / E::kM, kAcross = Columns / E::kN;

  typename E::Total totals_[kDown][kAcross];

  // Every row begins a cache line, and an iteration of the K loop reads one line. A compiler that sees this
  // needs no arithmetic for a load.
  static constexpr uintptr_t kLine = kEngineDepth * sizeof(T);
  static XPUNORM_INLINE uintptr_t first_line(Global<T>* row) { return uintptr_t(row) & -kLine; }

  // Intel's load makes its pointer generic, and forgets the alignment of one that was not.
  template <class Matrix>
  static XPUNORM_INLINE void load_part(Matrix& matrix, uintptr_t line, int part, int64_t pitch) {
    using Pointer =
        sycl::multi_ptr<T, sycl::access::address_space::generic_space, sycl::access::decorated::no>;
    joint_matrix_load(sub_group(), matrix, Pointer((T*)(line | part * E::kK * sizeof(T))), pitch);
  }

 public:
  static constexpr int kRows = Rows, kPassRows = E::kM, kPadding = 0;
  static constexpr int kLocalFloats = SubGroups * kPassRows * Columns;

  XPUNORM_INLINE void multiply(const GemmArgs& args, const Block& block, int, int tile_row, Local<float>*) {
    repeat_inline<kDown * kAcross>(
        [&](int at) { joint_matrix_fill(sub_group(), totals_[at / kAcross][at % kAcross], 0.0f); });
    const auto input_rows = [&](int row) XPUNORM_LAMBDA {
      return first_line(global<T>(args.input) + Input<true>(args, block).start(tile_row + row));
    };
    const auto weight_rows = [&](int half, int row, int count) XPUNORM_LAMBDA {
      const ProductArgs w = block.product(half);
      const int first = smaller(block.weight_row(half) + row, w.n - count);
      return first_line(global<T>(w.weight) + block.batch * args.weight_batch + first * w.pitch);
    };
    auto inputs = generate<kDown>([&](int i) { return input_rows(i * E::kM); });
    auto weights = generate<kAcross>([&](int j) { return weight_rows(j % 2, j / 2 * E::kN, E::kN); });

    // Sub-groups that will read the same lines share the work of asking for them, two lines to each lane.
    static_assert(Rows == 2 * kSubGroup && Columns == 4 * kSubGroup);
    const int lane = sub_group_lane();
    const uintptr_t own_input = input_rows(block.across % 2 * kSubGroup + lane);
    const uintptr_t other = option::across() == 1
                                ? input_rows(kSubGroup + lane)
                                : weight_rows(block.down % 2, block.down / 2 % 2 * kSubGroup + lane, 1);

    const uint32_t steps = args.k / kEngineDepth;
    uint32_t step = 0;
    XPUNORM_NO_UNROLL
    do {  // a branch that skipped this loop would make the compiler keep two copies of the totals
      if (const uintptr_t ahead = smaller(step + option::prefetch(), steps - 1) * kLine; option::prefetch())
        prefetch((Global<char>*)(own_input + ahead)), prefetch((Global<char>*)(other + ahead));
      repeat_inline<kEngineDepth / E::kK>([&](int part) {
        typename E::Left left[kDown];
        repeat_inline<kDown>([&](int i) { load_part(left[i], inputs[i], part, args.input_pitch); });
        repeat_inline<kAcross>([&](int j) {
          typename E::Right right;
          load_part(right, weights[j], part, block.product(j % 2).pitch);
          repeat_inline<kDown>(
              [&](int i) { joint_matrix_mad(sub_group(), totals_[i][j], left[i], right, totals_[i][j]); });
        });
      });
      repeat_inline<kDown>([&](int i) { inputs[i] += kLine; });
      repeat_inline<kAcross>([&](int j) { weights[j] += kLine; });
    } while (++step < steps);
  }

  XPUNORM_INLINE void unload(int pass, const Block& block, const Sums& sums) const {
    repeat_inline<kAcross>([&](int j) {
      E::store(totals_[pass][j], sums.at(0, block.down * kPassRows, block.tile_column(j % 2) + j / 2 * E::kN),
               sums.pitch);
    });
  }
};

}  // namespace xpunorm
