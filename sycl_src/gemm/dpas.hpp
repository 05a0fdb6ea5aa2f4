// The instruction of Intel's matrix engine, by SPV_INTEL_subgroup_matrix_multiply_accumulate. Unlike with a
// joint_matrix, it is known which lane holds which element. No CPU device has it.
#pragma once

#include "gemm/block.hpp"

namespace xpunorm {

inline constexpr int kDpasRows = 8, kDpasDepth = 16;

// 8 rows. A lane has one of the 16 elements along K, or on Arc A two neighbours.
using LeftFragment = std::conditional_t<kSubGroup == 16, short, int> __attribute__((ext_vector_type(8)));
using RightFragment = int __attribute__((ext_vector_type(8)));    // 8 pairs along K; a lane has one column
using TotalFragment = float __attribute__((ext_vector_type(8)));  // 8 rows; a lane has one column

}  // namespace xpunorm

SYCL_EXTERNAL
__attribute__((convergent)) xpunorm::TotalFragment __spirv_SubgroupMatrixMultiplyAccumulateINTEL(
    int depth, xpunorm::LeftFragment, xpunorm::RightFragment, xpunorm::TotalFragment, int types);
SYCL_EXTERNAL __attribute__((const)) uint16_t __spirv_ConvertFToBF16INTEL(float) noexcept;

namespace xpunorm {

template <Type Element>
XPUNORM_INLINE TotalFragment dpas(LeftFragment left, RightFragment right, TotalFragment total) {
  constexpr int kOperandTypes = Element == Type::float16 ? 0xc00 : 0x3000;  // as SPIR-V numbers them
  return __spirv_SubgroupMatrixMultiplyAccumulateINTEL(kDpasDepth, left, right, total, kOperandTypes);
}

// Rounds to the engine's type. Every GPU with an engine converts to bfloat16 in one instruction.
template <Type Element>
XPUNORM_INLINE uint16_t narrowed(float x) {
  return Element == Type::float16 ? narrow_float16(x) : __spirv_ConvertFToBF16INTEL(x);
}

template <Type Element>
XPUNORM_INLINE uint32_t narrowed(float low, float high) {
  using Halves = uint16_t __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, Halves{narrowed<Element>(low), narrowed<Element>(high)});
}

}  // namespace xpunorm
