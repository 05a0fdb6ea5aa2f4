// The weight loader: plain, 8-bit or 4-bit, as type::weight() says. uint8 holds two 4-bit values, and
// int32 four unsigned 8-bit values.
#pragma once

#include "gemm/codebook.hpp"

namespace xpunorm {

XPUNORM_INLINE bool has_scales() { return type::weight_scale() != Type::absent; }
XPUNORM_INLINE bool is_packed() { return type::weight() == Type::uint8; }
XPUNORM_INLINE bool is_float8() { return type::weight() == Type::float8_e4m3fn; }
XPUNORM_INLINE bool has_unsigned_bytes() { return type::weight() == Type::int32; }

// Returns which nibble of a word, counted from the lowest, holds its value i.
XPUNORM_INLINE int nibble_of(int i) { return i ^ option::high_first(); }

// Returns `into` with byte i of `word` at byte `place`, which must be zero in `into`.
XPUNORM_INLINE uint32_t with_byte(uint32_t into, int place, uint32_t word, int i) {
#ifdef __NVPTX__
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(word) : "r"(into), "r"(0x7654 + ((i - 4 - place) << 4 * place)));
  return word;
#else
  return into | (word >> 8 * i & 0xff) << 8 * place;
#endif
}

// `biased_byte` returns byte i of a word, plus kByteBias. NVIDIA's conversions from integers are slow, so
// there the byte is put in a float's low bits.
inline constexpr float kByteBias = kSubGroup == 32 ? 0x1p23f : 0;
XPUNORM_INLINE float biased_byte(uint32_t word, int i) {
  const float byte = word >> 8 * i & 0xff;
  return kByteBias ? float_of(with_byte(0x4b000000, 0, word, i)) : byte;
}

// `biased_nibble` returns half of nibble i of a word, plus kNibbleBias, by putting it just below a float's
// exponent.
inline constexpr float kNibbleBias = 8;
XPUNORM_INLINE float biased_nibble(uint32_t word, int i) {
  return float_of(with_byte(0x41000000, 2, (i % 2 ? word >> 1 : word << 3) & 0x78787878, i / 2));
}

// Returns byte i of a word as a float8_e4m3fn, divided by 256, by reading its bits as a float16's. For NaN, a
// carry fills the exponent.
XPUNORM_INLINE float float8_byte(uint32_t word, int i) {
  const uint32_t high = i % 2 ? word : word << 8, magnitudes = high & 0x7f007f00;
  const uint32_t halves = (magnitudes | ((magnitudes + 0x01000100) & 0x80008000)) >> 1 | (high & 0x80008000);
  return widen_float16(i / 2 ? halves >> 16 : halves);
}

XPUNORM_INLINE float read_number(Type type, const void* base, int64_t index) {
  if (type == Type::int8) return global<int8_t>(base)[index];
  if (type == Type::uint8) return global<uint8_t>(base)[index];
  if (type == Type::int32) return global<int32_t>(base)[index];
  return load<float, 1>(type, base, index)[0];
}

// The scale and the zero point of one group of a quantised weight, which is `values * scale`.
class Quantisation {
  // Both are subtracted from a biased code, `whole_` first, since that subtraction is exact.
  float whole_ = 0, rest_ = 0;

  static XPUNORM_INLINE bool has_rest() {
    return type::zero_point() != Type::absent && (type::zero_point() <= Type::float64 || is_float8());
  }
  XPUNORM_INLINE Chunk less_rest(const Chunk& x) const { return has_rest() ? x - rest_ : x; }

 public:
  float scale = 1;

  Quantisation() = default;
  XPUNORM_INLINE Quantisation(const ProductArgs& w, int row, int k) {
    const uint32_t group = option::group() ? uint32_t(k) / option::group() : 0;
    const auto index = [&](uint32_t down, uint32_t along)
                           XPUNORM_LAMBDA { return row * down + group * along; };
    scale = load<float, 1>(type::weight_scale(), w.weight_scale, index(w.scale_row, w.scale_group))[0];
    if (has_codebook()) return;
    rest_ = is_packed() ? 8 : has_unsigned_bytes() ? 128 : 0;
    if (type::zero_point() != Type::absent)
      rest_ = read_number(type::zero_point(), w.zero_point, index(w.zero_row, w.zero_group));
    if (is_packed()) scale *= 2, rest_ *= 0.5f;
    whole_ = is_packed() ? kNibbleBias : kByteBias + (has_unsigned_bytes() ? 0 : 128);
    whole_ += has_rest() ? 0 : rest_;
    if (is_float8()) scale *= 256, rest_ *= 0x1p-8f;
  }

  // Returns what must be subtracted from a biased nibble.
  XPUNORM_INLINE float nibble_offset() const { return has_rest() ? whole_ + rest_ : whole_; }

  static XPUNORM_INLINE Chunk biased_nibbles(uint32_t word) {
    return generate<kChunk>([&](int i) { return biased_nibble(word, nibble_of(i)); });
  }
  XPUNORM_INLINE Chunk of_nibbles(uint32_t word) const { return less_rest(biased_nibbles(word) - whole_); }

  // Computes dot(x, of_nibbles(word)) with one subtraction and not eight. The bias is small, and so costs
  // only two bits.
  XPUNORM_INLINE float dot_nibbles(const Chunk& x, uint32_t word) const {
    const Chunk biased = biased_nibbles(word);
    float total = -nibble_offset() * sum(x);
    repeat<kChunk>([&](int i) { total = x[i] * biased[i] + total; });
    return total;
  }

  XPUNORM_INLINE Chunk of_bytes(uint32_t low, uint32_t high) const {
    const Pack<uint32_t, 2> words = {{low, high}};
    if (is_float8())
      return less_rest(generate<kChunk>([&](int i) { return float8_byte(words[i / 4], i % 4); }));
    const uint32_t signs = has_unsigned_bytes() ? 0 : 0x80808080;
    return less_rest(generate<kChunk>([&](int i) { return biased_byte(words[i / 4] ^ signs, i % 4); }) -
                     whole_);
  }
};

// Some elements of one row of a weight, as they are stored. With kAligned they are 16 bytes or more, and
// share one scale. Otherwise they are read one by one, and past the row's end repeat its last.
template <bool kAligned, class Codebook = GlobalCodebook>
class Piece {
  Pack<uint32_t, kChunk> words_ = {};
  Quantisation group_;
  Codebook codebook_;

  static XPUNORM_INLINE bool holds_floats() { return !kAligned || type::weight() == Type::float32; }

  XPUNORM_INLINE Chunk of_nibbles(const Quantisation& group, uint32_t word) const {
    if (!has_codebook()) return group.of_nibbles(word);
    return generate<kChunk>([&](int i) { return codebook_[word >> 4 * nibble_of(i)]; });
  }

  XPUNORM_INLINE float element(const ProductArgs& w, int64_t start, int row, int k) const {
    if (!has_scales()) return load<float, 1>(type::weight(), w.weight, start + k)[0];
    const uint32_t byte = global<uint8_t>(w.weight)[start + (is_packed() ? k >> 1 : k)];
    const Quantisation group(w, row, k);
    if (!is_packed()) return group.of_bytes(byte, 0)[0] * group.scale;
    return of_nibbles(group, (byte >> 4 * nibble_of(k % 2) & 15) * 0x11)[0] * group.scale;
  }

 public:
  static constexpr int kMostChunks = kAligned ? 4 : 1;
  static XPUNORM_INLINE int chunks() { return !kAligned || !has_scales() ? 1 : is_packed() ? 4 : 2; }
  static XPUNORM_INLINE int size() { return chunks() * kChunk; }

  // Returns the address of element k of a row. `start` is the offset of the batch's matrix, and `k` a
  // multiple of size().
  static XPUNORM_INLINE Global<char>* address(const ProductArgs& w, int64_t start, int row, int k) {
    const int bytes = has_scales() ? 1 : size_of(type::weight());
    return global<char>(w.weight) + (start + row * w.pitch + (is_packed() ? k >> 1 : k)) * bytes;
  }

  Piece() = default;
  XPUNORM_INLINE Piece(const ProductArgs& w, int64_t start, int row, int k, int depth, Codebook codebook)
      : codebook_(codebook) {
    if constexpr (kAligned) {
      k = smaller(k, depth - size());
      repeat<2>([&](int i) {
        if (i && !holds_floats()) return;
        const Quad quad = read_once<Quad>(address(w, start, row, k) + i * sizeof(Quad));
        repeat<4>([&](int j) { words_[4 * i + j] = quad[j]; });
      });
      if (has_scales()) group_ = Quantisation(w, row, k);
    } else {
      repeat<kChunk>([&](int i) {
        words_[i] = bits_of(element(w, start + row * w.pitch, row, smaller(k + i, depth - 1)));
      });
    }
  }

  // Takes 16 bytes of a quantised weight that have been read already.
  XPUNORM_INLINE Piece(Quad codes, const Quantisation& group, Codebook codebook)
      : words_{{codes[0], codes[1], codes[2], codes[3]}}, group_(group), codebook_(codebook) {}

  XPUNORM_INLINE uint32_t word(int i) const { return words_[i]; }
  XPUNORM_INLINE const Quantisation& group() const { return group_; }

  // The weight is values(chunk) * scale().
  XPUNORM_INLINE float scale() const { return group_.scale; }
  XPUNORM_INLINE Chunk values(int chunk) const {
    if (kAligned && (chunk || has_scales())) {  // the tests of `chunk` only keep dead code out of the image
      if (chunk >= 2 || is_packed()) return of_nibbles(group_, words_[chunk]);
      return group_.of_bytes(words_[2 * chunk], words_[2 * chunk + 1]);
    }
    if (holds_floats()) return generate<kChunk>([&](int i) { return float_of(words_[i]); });
    if (type::weight() == Type::float16)
      return generate<kChunk>([&](int i) { return unpack(Type::float16, words_, i); });
    return generate<kChunk>([&](int i) { return unpack(Type::bfloat16, words_, i); });
  }

  XPUNORM_INLINE float times(const Chunk& x, int chunk) const {
    if (kAligned && (chunk >= 2 || is_packed()) && !has_codebook())
      return group_.dot_nibbles(x, words_[chunk]);
    return dot(x, values(chunk));
  }

  // Returns a chunk of the weight in the 16-bit type that a matrix engine takes.
  XPUNORM_INLINE Quad narrowed(Type element, int chunk) const {
    return chunk || has_scales() ? narrow(element, values(chunk) * scale())
                                 : Quad{words_[0], words_[1], words_[2], words_[3]};
  }
};

}  // namespace xpunorm
