// A sub-group's tile of the product on the matrix engine: XMX, AMX or tensor cores.
#pragma once

#include "gemm/operands.hpp"

namespace xpunorm {

// As `repeat`, but never a loop. For SPIR-V, DPC++ leaves unrolling to the driver, and meanwhile turns
// `if (i == pass)` into a variable index, which sends the matrices to memory.
template <int N, class Body>
XPUNORM_INLINE void spell_out(Body body) {
  if constexpr (N > 0) {
    spell_out<N - 1>(body);
    [[clang::always_inline]] body(N - 1);
  }
}

// The weight is read where it lies, as a column-major B. The planner checks that its address, pitch
// and shape suit that.
template <Type Element, int Rows, int Columns, int Depth>
class MatrixTile {
  // The engine's own shape: 8x8x16 on Arc A, 8x16x16 on Xe2 and Max, and 16x16x16 on NVIDIA.
  static constexpr int kM = kSubGroup == 32 ? 16 : 8, kN = kSubGroup == 8 ? 8 : 16, kK = kEngineDepth;
  static_assert(Element == Type::bfloat16 || Element == Type::float16);
  static_assert(Rows % kM == 0 && Columns % kN == 0 && Depth % kK == 0 && kK % kN == 0);

  using T = std::conditional_t<Element == Type::float16, sycl::half, sycl::ext::oneapi::bfloat16>;
  using Use = sycl::ext::oneapi::experimental::matrix::use;
  using Layout = sycl::ext::oneapi::experimental::matrix::layout;
  template <class Value, Use Role, int Height, int Width, Layout Order>
  using Matrix = sycl::ext::oneapi::experimental::matrix::joint_matrix<sycl::sub_group, Value, Role, Height,
                                                                       Width, Order>;

  Matrix<float, Use::accumulator, kM, kN, Layout::dynamic> sums_[Rows / kM][Columns / kN];

  // Intel's engines have block loads from global memory. NVIDIA's would read it 4 bytes at a time, so
  // there the weight comes through local memory, 16 bytes a lane and a stage ahead.
  static constexpr bool kThroughLocal = kSubGroup == 32;
  static constexpr int kRowQuads = Depth / kChunk, kScratchPitch = Depth + kChunk;
  static constexpr int kQuads = kThroughLocal ? Columns * kRowQuads / kSubGroup : 0;
  Quad fetched_[kQuads ? kQuads : 1];

 public:
  using Staged = uint16_t;
  static constexpr int kRows = Rows, kColumns = Columns, kDepth = Depth, kPassRows = kM;
  static constexpr int kScratch = kThroughLocal ? Columns * kScratchPitch : 0;
  static constexpr bool kNarrowRange = Element == Type::float16;

  XPUNORM_INLINE MatrixTile() {
    spell_out<Rows / kM>([&](int i) {
      spell_out<Columns / kN>([&](int j) { joint_matrix_fill(sub_group(), sums_[i][j], 0.0f); });
    });
  }

  static XPUNORM_INLINE void stage(Local<Staged>* at, const Chunk& x) {
    Quad words;
    repeat<kChunk / 2>([&](int i) { words[i] = pack_pair(Element, x[2 * i], x[2 * i + 1]); });
    *(Local<Quad>*)at = words;
  }

  XPUNORM_INLINE void fetch(const Product& b, int column, int k, int depth) {
    repeat<kQuads>([&](int i) {
      const uint32_t quad = i * kSubGroup + sub_group_lane();
      const int64_t row = b.start + smaller<int>(column + quad / kRowQuads, b.n - 1) * b.pitch;
      fetched_[i] = *(Global<Quad>*)(global<Staged>(b.weight) + row +
                                     smaller<int>(k + quad % kRowQuads * kChunk, depth - kChunk));
    });
  }

  XPUNORM_INLINE void commit(Local<Staged>* scratch) {
    repeat<kQuads>([&](int i) {
      const uint32_t quad = i * kSubGroup + sub_group_lane();
      *(Local<Quad>*)(scratch + quad / kRowQuads * kScratchPitch + quad % kRowQuads * kChunk) = fetched_[i];
    });
  }

  XPUNORM_INLINE void accumulate(Local<Staged>* a, int pitch, Local<Staged>* scratch, const Product& b,
                                 int column, int k, int depth) {
    const auto local = [](Local<Staged>* at)
                           XPUNORM_LAMBDA { return sycl::decorated_local_ptr<T>((Local<T>*)at); };
    // Intel GPUs have the registers for one step's operands, and hide latency with more threads.
#pragma unroll(kThroughLocal ? Depth / kK : 1)
    for (int offset = 0; offset < Depth; offset += kK) {
      Matrix<T, Use::a, kM, kK, Layout::row_major> left[Rows / kM];
      spell_out<Rows / kM>(
          [&](int i) { joint_matrix_load(sub_group(), left[i], local(a + i * kM * pitch + offset), pitch); });
      spell_out<Columns / kN>([&](int j) {
        Matrix<T, Use::b, kK, kN, Layout::col_major> right;
        if constexpr (kThroughLocal) {
          joint_matrix_load(sub_group(), right, local(scratch + j * kN * kScratchPitch + offset),
                            kScratchPitch);
        } else {
          const int64_t row = b.start + smaller(column + j * kN, b.n - kN) * b.pitch;
          Global<T>* at = global<T>(b.weight) + row + smaller(k + offset, depth - kK);
          joint_matrix_load(sub_group(), right, sycl::decorated_global_ptr<T>(at), b.pitch);
        }
        spell_out<Rows / kM>(
            [&](int i) { joint_matrix_mad(sub_group(), sums_[i][j], left[i], right, sums_[i][j]); });
      });
    }
  }

  XPUNORM_INLINE void unload(int pass, Local<float>* c, int pitch) {
    spell_out<Rows / kM>([&](int i) {
      if (i != pass) return;
      spell_out<Columns / kN>([&](int j) {
        const sycl::decorated_local_ptr<float> at(c + j * kN);
        joint_matrix_store(sub_group(), sums_[i][j], at, pitch, Layout::row_major);
      });
    });
  }
};

}  // namespace xpunorm
