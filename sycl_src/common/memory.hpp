// Loads and stores of N neighbouring elements of any type, up to 16 bytes per access. The planner
// picks N so that the addresses are aligned.
#pragma once

#include "common/convert.hpp"

namespace xpunorm {

// N elements of `Size` bytes, packed into 32-bit words.
template <int Size, int N>
struct Packed {
  static_assert(N > 0 && (N & (N - 1)) == 0, "an access covers a power of two of elements");
  static constexpr int kBytes = Size * N;
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kPerAccess = kWords < 4 ? kWords : 4;
  using Access = uint32_t __attribute__((ext_vector_type(kPerAccess)));
  using Small = std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;

  static XPUNORM_INLINE Pack<uint32_t, kWords> read(const void* base, int64_t index) {
    Global<char>* address = global<char>(base) + index * Size;
    Pack<uint32_t, kWords> words;
    if constexpr (kWords == 1) {
      words[0] = *(Global<Small>*)address;
    } else {
      repeat<kWords / kPerAccess>([&](int i) {
        const Access access = ((Global<Access>*)address)[i];
        repeat<kPerAccess>([&](int j) { words[i * kPerAccess + j] = access[j]; });
      });
    }
    return words;
  }

  template <class Word>
  static XPUNORM_INLINE void write(void* base, int64_t index, Word word) {
    Global<char>* address = global<char>(base) + index * Size;
    const auto words = generate<kWords>(word);
    if constexpr (kWords == 1) {
      *(Global<Small>*)address = words[0];
    } else {
      repeat<kWords / kPerAccess>([&](int i) {
        Access access;
        repeat<kPerAccess>([&](int j) { access[j] = words[i * kPerAccess + j]; });
        ((Global<Access>*)address)[i] = access;
      });
    }
  }
};

// Returns element i of 16-bit elements that lie two to a word.
template <int Words>
XPUNORM_INLINE float unpack(Type type, const Pack<uint32_t, Words>& words, int i) {
  const uint32_t word = words[i / 2];
  if (type == Type::float16) return widen_float16(i % 2 ? word >> 16 : word);
  return float_of(i % 2 ? word & 0xffff0000 : word << 16);
}

XPUNORM_INLINE uint32_t pack_pair(Type type, float low, float high) {
  return type == Type::float16 ? narrow_float16(low) | narrow_float16(high) << 16 : pack_bfloat16(low, high);
}

XPUNORM_INLINE int size_of(Type type) { return type == Type::float64 ? 8 : type == Type::float32 ? 4 : 2; }

template <class Real, int N>
XPUNORM_INLINE Pack<Real, N> load(Type type, const void* base, int64_t index) {
  if constexpr (sizeof(Real) == 8) {
    if (type == Type::float64) return generate<N>([&](int i) { return global<Real>(base)[index + i]; });
  }
  if (type == Type::float32) {
    const auto words = Packed<4, N>::read(base, index);
    return generate<N>([&](int i) { return Real(float_of(words[i])); });
  }
  const auto words = Packed<2, N>::read(base, index);
  if (type == Type::float16) return generate<N>([&](int i) { return Real(unpack(Type::float16, words, i)); });
  return generate<N>([&](int i) { return Real(unpack(Type::bfloat16, words, i)); });
}

template <class Real, int N>
XPUNORM_INLINE void store(Type type, void* base, int64_t index, const Pack<Real, N>& x) {
  if constexpr (sizeof(Real) == 8) {
    if (type == Type::float64) return repeat<N>([&](int i) { global<Real>(base)[index + i] = x[i]; });
  }
  const auto store_pairs = [&](Type narrow) XPUNORM_LAMBDA {
    Packed<2, N>::write(base, index, [&](int i) { return pack_pair(narrow, x[2 * i], x[(2 * i + 1) % N]); });
  };
  if (type == Type::float32) {
    Packed<4, N>::write(base, index, [&](int i) { return bits_of(x[i]); });
  } else if (type == Type::float16) {
    store_pairs(Type::float16);
  } else {
    store_pairs(Type::bfloat16);
  }
}

template <class Real, int N>
XPUNORM_INLINE void store_quantised(Type type, void* base, int64_t index, const Pack<Real, N>& x) {
#ifdef __NVPTX__
  if (N > 1 && option::native_fp8() && type != Type::int8) {
    return Packed<1, N>::write(base, index, [&](int i) {
      const auto pair = [&](int at) {
        return pack_float8(type == Type::float8_e4m3fn, x[at % N], x[(at + 1) % N]);
      };
      return pair(4 * i) | pair(4 * i + 2) << 16;
    });
  }
#endif
  const auto codes = type == Type::int8 ? generate<N>([&](int i) { return narrow_int8(x[i]); })
                                        : generate<N>([&](int i) { return narrow_float8(type, x[i]); });
  Packed<1, N>::write(base, index, [&](int i) {
    uint32_t word = 0;
    repeat<(N < 4 ? N : 4)>([&](int j) { word |= codes[4 * i + j] << 8 * j; });
    return word;
  });
}

// The index of an element within its row. With 64 bits, NVIDIA's assembler sees that a lane's vectors lie a
// constant apart, and keeps one address for all. On Intel GPUs 64 bits would only take more registers.
using Column = std::conditional_t<kSubGroup == 32, int64_t, int>;

// One row of a tensor, which begins at element `start` and is read N elements at a time. An absent operand
// has a null base and is never read.
template <class Real, int N, bool kWantsOneAddress = true>
struct Operand {
  static constexpr bool kOneAddress = kSubGroup == 32 && kWantsOneAddress;
  Type type;
  void* base;
  int64_t start;

  XPUNORM_INLINE explicit operator bool() const { return type != Type::absent; }
  XPUNORM_INLINE Pack<Real, N> operator[](Column column) const {
    return load<Real, N>(type, from(), index(column));
  }
  XPUNORM_INLINE void put(Column column, const Pack<Real, N>& x) const {
    store(type, from(), index(column), x);
  }
  XPUNORM_INLINE void prefetch_at(Column column) const {
    if (*this) prefetch(global<char>(from()) + index(column) * size_of(type));
  }

  // `start` is added to the base first where that lets all of a lane's vectors share one address. See
  // `Column`.
  XPUNORM_INLINE void* from() const {
    return kOneAddress ? static_cast<char*>(base) + start * size_of(type) : base;
  }
  XPUNORM_INLINE int64_t index(Column column) const { return kOneAddress ? column : start + column; }
};

}  // namespace xpunorm
