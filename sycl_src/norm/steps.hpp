// The elementwise steps that the forward and the backward share.
#pragma once

#include "abi.hpp"
#include "common/convert.hpp"

namespace xpunorm {

// What turns x into the normalised value. The mean is a sum of two, because one number cannot hold
// it closely enough when it dwarfs the spread. These are also the saved statistics, in this order.
template <class Real>
struct Moments {
  Real rstd, mean = 0, mean_rest = 0;

  template <int E>
  XPUNORM_INLINE Pack<Real, E> normalise(const Pack<Real, E>& x) const {
    if (option::center()) return (x - mean - mean_rest) * rstd;
    return x * rstd;
  }

  static XPUNORM_INLINE Moments load(const void* stats, int64_t index) {
    Global<Real>* saved = global<Real>(stats);
    if (option::center()) return {saved[3 * index], saved[3 * index + 1], saved[3 * index + 2]};
    return {saved[index]};
  }

  XPUNORM_INLINE void store(void* stats, int64_t index) const {
    Global<Real>* saved = global<Real>(stats) + (option::center() ? 3 * index : index);
    saved[0] = rstd;
    if (option::center()) saved[1] = mean, saved[2] = mean_rest;
  }
};

template <class Real, int E>
XPUNORM_INLINE Pack<Real, E> with_offset(const Pack<Real, E>& weight, uint64_t offset_bits) {
  return option::offset() ? weight + real_of<Real>(offset_bits) : weight;
}

template <class Real, int E>
struct Activation {
  Pack<Real, E> gate, sigmoid;

  XPUNORM_INLINE explicit Activation(const Pack<Real, E>& gate)
      : gate(gate), sigmoid(generate<E>([&](int i) { return reciprocal(1 + exponential(-gate[i])); })) {}

  XPUNORM_INLINE Pack<Real, E> value() const { return option::silu() ? gate * sigmoid : sigmoid; }

  XPUNORM_INLINE Pack<Real, E> slope() const {
    const auto rest = filled<E>(Real(1)) - sigmoid;
    return option::silu() ? sigmoid * (gate * rest + 1) : sigmoid * rest;
  }
};

}  // namespace xpunorm
