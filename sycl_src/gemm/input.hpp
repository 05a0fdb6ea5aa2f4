// The input of a GEMM, with the steps of a norm that comes before the product.
#pragma once

#include <limits>

#include "common/reduce.hpp"
#include "gemm/dpas.hpp"

namespace xpunorm {

// Rows past the last repeat it, and elements past the end of a row are zero. `kUsesDpas` says that the
// image is only for GPUs that have that instruction.
template <bool kAligned, bool kUsesDpas = false>
class Input {
  const GemmArgs& args_;
  const Block& block_;

  template <int N>
  XPUNORM_INLINE Pack<float, N> read(Type type, const void* base, int64_t start, int k) const {
    if constexpr (kAligned && kSubGroup == 32)
      return load<float, N>(type, base, start + smaller(k, args_.k - N));
    if constexpr (kAligned) {  // summed in this order, an address takes an Intel GPU one 64-bit addition
      const uint32_t bytes = uint32_t(option::exact() ? k : smaller(k, args_.k - N)) * size_of(type);
      return load<float, N>(type, static_cast<const char*>(base) + start * size_of(type) + bytes, 0);
    }
    return generate<N>(
        [&](int i) { return load<float, 1>(type, base, start + smaller(k + i, args_.k - 1))[0]; });
  }

  // Unsigned, a row takes an Intel GPU fewer instructions to multiply by a pitch.
  XPUNORM_INLINE std::conditional_t<kSubGroup == 32, int, uint32_t> clamped(int row) const {
    return smaller(row, args_.m - 1);
  }

  template <int N>
  static XPUNORM_INLINE Pack<float, N> rounded(const Pack<float, N>& x) {
    if constexpr (kUsesDpas) {
      if (type::input_sum() == Type::bfloat16)
        return generate<N>([&](int i) { return float_of(narrowed<Type::bfloat16>(x[i]) << 16); });
    }
    return round_to(type::input_sum(), x);
  }

  // Returns the sum of squares of every `step`th chunk of a row, from chunk `first` on, with `AtOnce` reads
  // in flight.
  template <int AtOnce>
  XPUNORM_INLINE float squares(int row, float scale, int first, int step) const {
    float total = 0;
    XPUNORM_NO_UNROLL
    for (int start = first * kChunk; start < args_.k; start += AtOnce * step * kChunk) {
      repeat<AtOnce>([&](int i) {
        const int k = start + i * step * kChunk;
        const Chunk x = source(row, smaller(k, (args_.k - 1) & -kChunk)) * scale;
        total += k < args_.k ? dot(x, x) : 0;
      });
    }
    return total;
  }

 public:
  XPUNORM_INLINE Input(const GemmArgs& args, const Block& block) : args_(args), block_(block) {}

  static XPUNORM_INLINE bool adds() { return type::input_residual() != Type::absent; }
  static XPUNORM_INLINE bool has_weight() { return type::input_norm_weight() != Type::absent; }
  static XPUNORM_INLINE bool keeps_sum() { return type::input_sum() != Type::absent; }

  XPUNORM_INLINE int64_t start(int row) const {
    return block_.batch * args_.input_batch + clamped(row) * args_.input_pitch;
  }

  // Returns N elements of what is normalised: the input, or its rounded sum with the residual.
  template <int N = kChunk>
  XPUNORM_INLINE Pack<float, N> source(int row, int k) const {
    auto x = read<N>(type::input(), args_.input, start(row), k);
    if (adds())
      x = x +
          read<N>(type::input_residual(), args_.input_residual, clamped(row) * args_.input_residual_pitch, k);
    if (keeps_sum()) x = rounded(x);
    if (option::exact()) return x;
    return generate<N>([&](int i) { return (kAligned ? k : k + i) < args_.k ? x[i] : 0.0f; });
  }

  template <int N>
  XPUNORM_INLINE Pack<float, N> weighted(const Pack<float, N>& x, int k) const {
    if (!has_weight()) return x;
    const auto w = read<N>(type::input_norm_weight(), args_.input_norm_weight, 0, k);
    return x * (option::offset() ? w + args_.weight_offset : w);
  }

  // Returns a row's rstd, from its sum of squares. In the rare row where that overflowed, this work-item
  // measures the row again by itself.
  XPUNORM_INLINE float rstd(int row, float total) const {
    constexpr float kShrink = shrink_factor<float>();
    if (total <= std::numeric_limits<float>::max()) return inverse_root(total / args_.k + args_.eps);
    return inverse_root(squares<1>(row, kShrink, 0, 1) / args_.k) * kShrink;
  }

  // Returns a row's rstd by a pass of its own, which each run of `lanes` lanes makes together.
  XPUNORM_INLINE float measured(int row, int lanes) const {
    return rstd(row, reduce_lanes(squares<4>(row, 1, uint32_t(sub_group_lane()) % lanes, lanes), lanes));
  }

  // Stores the sum of the input and the residual. The blocks that have these rows share the work, a chunk to
  // each work-item.
  XPUNORM_INLINE void store_sum() const {
    const uint32_t chunks = divide_up(args_.k, kChunk), items = block_.sub_groups * kSubGroup;
    const uint32_t count = chunks * smaller(block_.rows, args_.m - block_.first_row);
    XPUNORM_NO_UNROLL
    for (int64_t at = int64_t(block_.number) * items + local_id(); at < count;
         at += int64_t(args_.tiles) * items) {
      const int row = block_.first_row + uint32_t(at) / chunks, k = uint32_t(at) % chunks * kChunk;
      const Chunk x = source(row, k);
      const int64_t index = int64_t(row) * args_.k + k;
      if constexpr (kAligned) {
        store(type::input_sum(), args_.input_sum, index, x);
      } else {
        repeat<kChunk>([&](int i) {
          if (k + i < args_.k) store(type::input_sum(), args_.input_sum, index + i, Pack<float, 1>{x[i]});
        });
      }
    }
  }
};

}  // namespace xpunorm
