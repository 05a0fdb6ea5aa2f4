// The gate's activations. Each is a distribution function of the gate, and all but the sigmoid multiply the
// gate by that.
#pragma once

#include "abi.hpp"
#include "common/pack.hpp"

namespace xpunorm {

template <class Real, class... Rest>
XPUNORM_INLINE Real polynomial(Real u, Real highest, Rest... rest) {
  Real total = highest;
  ((total = total * u + rest), ...);
  return total;
}

// Returns the normal distribution's tail beyond x >= 0, divided by exp(-x^2 / 2). That is P(u) / (x + k),
// with u = (x - k) / (x + k). P is a Chebyshev fit, within 7e-8 up to x = 14, or for doubles 2e-17 up to 39.
template <class Real>
XPUNORM_INLINE Real scaled_tail(Real x) {
  constexpr Real kPivot = sizeof(Real) == 8 ? 5 : 4;
  const Real inverse = reciprocal(x + kPivot), u = (x - kPivot) * inverse;
  if constexpr (sizeof(Real) == 8) {
    return inverse * polynomial(u, 2.224938767716443e-09, 7.630410417873182e-09, -1.0618274174239376e-08,
                                -6.667529339227571e-08, 4.375841598285575e-08, 4.3443907263764586e-07,
                                -3.374965203524632e-07, -2.7703209441469523e-06, 3.981182741532577e-06,
                                1.668170360977268e-05, -4.9762853165030135e-05, -5.937586616736071e-05,
                                0.000544899062695852, -0.0007978693748911934, -0.002993376769094473,
                                0.020795066797569855, -0.06911863870647982, 0.1650203661705007,
                                -0.3135331566712971, 0.49530561596997413, -0.6653825028900567,
                                0.769193049750063);
  } else {
    return inverse * polynomial(u, 0.0004497615f, 0.00163653605f, -0.00366897213f, -0.00759589632f,
                                0.0604326042f, -0.186509805f, 0.387135055f, -0.607897199f, 0.755285158f);
  }
}

// The activation of E gate values, and its slope. With kGelu false, the code of the two GELUs is left out.
template <class Real, int E, bool kGelu>
class Gate {
  using Values = Pack<Real, E>;
  static constexpr Real kSaturated = 39;  // beyond this, either GELU's distribution is 0 or 1
  static constexpr Real kPeak = Real(0.3989422804014327L), kCubic = Real(0.044715L);

  const Activation kind_ = Activation(option::activation());
  const Values gate_;
  Values level_, density_ = {};  // the distribution function, and for the GELUs its derivative

  XPUNORM_INLINE bool is(Activation gelu) const { return kGelu && kind_ == gelu; }
  static XPUNORM_INLINE Real sigmoid(Real x) { return reciprocal(1 + exponential(-x)); }
  XPUNORM_INLINE Real bounded(int i) const {
    return gate_[i] > kSaturated ? kSaturated : gate_[i] < -kSaturated ? -kSaturated : gate_[i];
  }

 public:
  XPUNORM_INLINE explicit Gate(const Values& gate) : gate_(gate) {
    if (is(Activation::gelu)) {
      repeat<E>([&](int i) {
        const Real x = bounded(i), size = x < 0 ? -x : x;
        const Real bell = size == kSaturated ? 0 : exponential(x * x / -2), tail = bell * scaled_tail(size);
        level_[i] = x < 0 ? tail : 1 - tail;
        density_[i] = bell * kPeak;
      });
    } else if (is(Activation::gelu_tanh)) {  // (1 + tanh(z)) / 2 is sigmoid(2 z)
      repeat<E>([&](int i) {
        const Real x = bounded(i), square = x * x;
        level_[i] = x == -kSaturated ? 0 : sigmoid(4 * kPeak * x * (1 + kCubic * square));
        density_[i] = level_[i] * (1 - level_[i]) * (4 * kPeak) * (1 + 3 * kCubic * square);
      });
    } else {
      level_ = generate<E>([&](int i) { return sigmoid(gate[i]); });
    }
  }

  XPUNORM_INLINE Values value() const { return kind_ == Activation::sigmoid ? level_ : gate_ * level_; }

  XPUNORM_INLINE Values slope() const {
    if (is(Activation::gelu) || is(Activation::gelu_tanh)) return multiply_add(gate_, density_, level_);
    const auto rest = filled<E>(Real(1)) - level_;
    return kind_ == Activation::silu ? level_ * (gate_ * rest + 1) : level_ * rest;
  }
};

}  // namespace xpunorm
