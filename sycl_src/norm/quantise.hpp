// The last step of a quantised forward: scale into 8 bits, and publish the scales and the largest magnitude.
#pragma once

#include "norm/row.hpp"

namespace xpunorm {

// The scale of a quantised row or block, worked out from its largest magnitude.
class QuantisationScale {
  const bool power_of_two_ = type::row_scale() == Type::float8_e8m0fnu;
  float scale_ = 1;
  uint32_t exponent_ = 0;  // biased, as in a float

 public:
  // Zeros get a scale of one, and no scale is too small to invert.
  XPUNORM_INLINE QuantisationScale(float largest, const ForwardArgs& args) {
    const float limit = largest_value(type::out());
    if (type::scale() != Type::absent) {
      scale_ = *global<float>(args.scale);
    } else if (power_of_two_) {
      // The ratio's exponent is the difference of the two exponents, plus one if the first mantissa is the
      // larger.
      const int32_t bits = magnitude_bits(largest), infinity = 0xff << 23;
      const int32_t ratio = ((bits - int32_t(bits_of(limit)) + 0x7fffff) >> 23) + 127;
      exponent_ = bits == 0 ? 127 : bits > infinity ? 255 : bits == infinity ? 254 : larger(ratio, 0);
    } else if (largest != 0) {
      scale_ = Max{}(largest * (1 / limit), 0x1p-126f);
    }
  }

  XPUNORM_INLINE float inverse() const {
    if (!power_of_two_) return 1 / scale_;
    return float_of(exponent_ == 255 ? 0x7fc00000 : exponent_ == 254 ? 1 << 22 : (254 - exponent_) << 23);
  }

  XPUNORM_INLINE void store(const ForwardArgs& args, int64_t index) const {
    if (power_of_two_) {
      global<uint8_t>(args.row_scale)[index] = exponent_;
    } else if (type::scale() == Type::absent) {
      global<float>(args.row_scale)[index] = scale_;
    }
  }
};

XPUNORM_INLINE uint32_t larger_magnitude(uint32_t bits, float y) {
#ifdef __NVPTX__
  float most = float_of(bits);  // one instruction, and not two
  asm("{.reg .f32 y; abs.f32 y, %1; max.NaN.f32 %0, %0, y;}" : "+f"(most) : "f"(y));
  return bits_of(most);
#else
  return larger(bits, magnitude_bits(y));
#endif
}

template <class Real, int E>
XPUNORM_INLINE uint32_t largest_bits(const Pack<Real, E>& y, uint32_t bits = 0) {
  repeat<E>([&](int i) { bits = larger_magnitude(bits, y[i]); });
  return bits;
}

struct Larger {
  XPUNORM_INLINE uint32_t operator()(uint32_t a, uint32_t b) const { return larger(a, b); }
};

XPUNORM_INLINE void raise_amax(const ForwardArgs& args, uint32_t bits) {
  sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                   sycl::access::address_space::global_space>
      amax(*static_cast<uint32_t*>(args.amax));
  // Reading first keeps most rows off the atomic. A stale value does no harm, since amax only grows.
#ifdef __NVPTX__
  const uint32_t so_far = amax.load();
#else
  const uint32_t so_far = *global<volatile uint32_t>(args.amax);  // Intel's compiler makes load() an atomic
#endif
  if (bits > so_far) amax.fetch_max(bits);
}

// Quantises a row that is in registers, where each block lies in one vector of a few neighbouring lanes.
// Returns the bits of this lane's largest magnitude.
template <int V, int E, class Values, class Put>
XPUNORM_INLINE uint32_t quantise_held_blocks(const Values& row, const Columns<E>& columns, Put put,
                                             const ForwardArgs& args, const Place& place) {
  const uint32_t size = option::block_lanes() * E;
  const int64_t first_block = place.index * ((columns.width + size - 1) / size);
  uint32_t most = 0;
  repeat<V>([&](int v) {
    const uint32_t column = columns[v];
    const auto y = row.at(v, column);
    const uint32_t bits =
        reduce_lanes(columns.inside(v) ? largest_bits(y) : 0, option::block_lanes(), Larger{});
    most = larger(most, bits);
    if (!place.live || !columns.inside(v)) return;
    const QuantisationScale scale(float_of(bits), args);
    put(y, column, scale.inverse());
    if (column % size == 0) scale.store(args, first_block + column / size);
  });
  return most;
}

// Quantises a streamed row, in blocks of any size. Each sub-group of the team takes one block at a time, and
// makes its values twice.
template <int E, class Real, class Values, class Put>
XPUNORM_INLINE uint32_t quantise_streamed_blocks(const Team<Real>& team, const Values& row, Put put,
                                                 const ForwardArgs& args, const Place& place) {
  const int width = args.space.width, blocks = divide_up(width, args.block_size);
  const int lanes = smaller(team.lanes, kSubGroup), lane = team.lane % lanes;
  uint32_t most = 0;
  XPUNORM_NO_UNROLL
  for (int first = 0; first < blocks; first += team.lanes / lanes) {
    const int block = first + team.lane / lanes, start = smaller(block, blocks) * args.block_size;
    const auto each = [&](auto visit) XPUNORM_LAMBDA {
      XPUNORM_NO_UNROLL
      for (int step = 0; step < args.block_size; step += lanes * E) {
        const int within = step + lane * E;
        if (within < args.block_size && start + within < width) [[clang::always_inline]]
          visit(row.at(0, start + within), start + within);
      }
    };
    uint32_t bits = 0;
    each([&](const auto& y, int) { bits = largest_bits(y, bits); });
    bits = reduce_lanes(bits, lanes, Larger{});
    most = larger(most, bits);
    const QuantisationScale scale(float_of(bits), args);
    const float factor = scale.inverse();
    each([&](const auto& y, int column) {
      if (place.live) put(y, column, factor);
    });
    if (place.live && lane == 0 && block < blocks) scale.store(args, place.index * blocks + block);
  }
  return most;
}

template <int V, class Real, int E, class Values>
XPUNORM_INLINE void quantise(Team<Real>& team, const Values& row, const Columns<E>& columns,
                             const Operand<Real, E>& out, const ForwardArgs& args, const Place& place) {
  const auto put = [&](const Pack<Real, E>& y, Column column, Real factor) XPUNORM_LAMBDA {
    store_quantised(out.type, out.base, out.start + column, y * factor);
  };
  const bool in_blocks = V > 0 ? option::block_lanes() : option::in_blocks();
  uint32_t bits = 0;
  if (!in_blocks) {
    row.each([&](const auto& y, int) { bits = largest_bits(y, bits); });
  } else if constexpr (V > 0) {
    bits = quantise_held_blocks<V>(row, columns, put, args, place);
  } else {
    bits = quantise_streamed_blocks<E>(team, row, put, args, place);
  }
  const float largest = team.reduce(Pack<Real, 1>{float_of(bits)}, Max{})[0];
  if (!place.live) return;
  if (!in_blocks) {
    const QuantisationScale scale(largest, args);
    const float factor = scale.inverse();
    row.each([&](const auto& y, Column column) { put(y, column, factor); });
    if (team.lane == 0) scale.store(args, place.index);
  }
  if (team.lane == 0) raise_amax(args, magnitude_bits(largest));
}

}  // namespace xpunorm
