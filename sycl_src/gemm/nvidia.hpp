// The instructions of NVIDIA's matrix engine.
#pragma once

#include "common/copies.hpp"
#include "gemm/block.hpp"

namespace xpunorm {

template <Type Element>
XPUNORM_INLINE void multiply_16x8x16(Pack<float, 4>& sums, Quad a, uint32_t b0, uint32_t b1) {
#define XPUNORM_MULTIPLY(type)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (Element == Type::float16) {
    XPUNORM_MULTIPLY("f16");
  } else {
    XPUNORM_MULTIPLY("bf16");
  }
#undef XPUNORM_MULTIPLY
}

// Loads four matrices of 8 rows. Each lane names one row, and gets a word of each matrix, as the engine takes
// them.
XPUNORM_INLINE Quad load_matrices(Local<Quad>* row) {
  uint32_t a, b, c, d;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
               : "r"(uint32_t(uintptr_t(row)))
               : "memory");
  return {a, b, c, d};
}

}  // namespace xpunorm
