// The elementwise steps that the forward and the backward share.
#pragma once

#include "common/activation.hpp"
#include "norm/rotation.hpp"

namespace xpunorm {

// Each family of kernels is the same forward and backward, without the code of the steps that it never takes.
enum class Family { norm, elementwise, rotary };

// Says which steps a family's kernels have. `kNorm` covers those that only the norms have.
template <Family F>
struct Has {
  static constexpr bool kSum = F != Family::rotary, kGate = kSum, kWeight = F != Family::elementwise;
  static constexpr bool kNorm = F == Family::norm, kGelu = F == Family::elementwise;
  static constexpr bool kRotation = F == Family::rotary;
  static XPUNORM_INLINE bool statistics() { return kNorm || (kRotation && !option::no_norm()); }
};

template <Family F, class Real, int E, bool kOneRopeAddress = false>
using OperandOf =
    std::conditional_t<F == Family::rotary, PairedOperand<Real, E, kOneRopeAddress>, Operand<Real, E>>;

XPUNORM_INLINE Type only_if(bool has, Type type) { return has ? type : Type::absent; }

// An operand whose strides may be zero. A flat one has one value for the whole row.
template <class Real, int E>
struct Broadcast {
  Operand<Real, E> values;
  bool flat;

  XPUNORM_INLINE Broadcast(Type type, void* base, int64_t start, bool flat)
      : values{type, base, start}, flat(flat) {}
  XPUNORM_INLINE explicit operator bool() const { return bool(values); }
  XPUNORM_INLINE Pack<Real, E> operator[](Column column) const {
    if constexpr (E == 1) return values[flat ? 0 : column];
    return flat ? filled<E>(load<Real, 1>(values.type, values.base, values.start)[0]) : values[column];
  }
};

// The statistics that turn x into the normalised value, in the order in which they are saved. The mean is a
// sum of two, because one number cannot hold it closely enough when it dwarfs the spread.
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

  static XPUNORM_INLINE int count() { return option::center() ? 3 : 1; }

  static XPUNORM_INLINE void prefetch_row(const void* stats, int64_t index) {
    prefetch((Global<char>*)(global<Real>(stats) + count() * index));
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

}  // namespace xpunorm
