// The forward of every norm: load (add, gate), reduce, scale (weight, bias, gate), store (quantise).
#pragma once

#include <limits>

#include "norm/row.hpp"
#include "norm/steps.hpp"

namespace xpunorm {

// The moments of row * scale, with the variance in place of rstd.
template <class Real, class Values>
XPUNORM_INLINE Moments<Real> measure(Team<Real>& team, const Values& row, int width, Real scale) {
  const Real count = width, inverse = reciprocal(count);
  // One refinement makes the quotient exact where it can be, so a constant row centres to zero.
  const auto average = [&](Real total) XPUNORM_LAMBDA {
    const Real rough = total * inverse;
    return (total - rough * count) * inverse + rough;
  };
  using One = Pack<Real, 1>;
  if (!option::center()) {
    return {
        average(team.reduce(row.total([&](const auto& x) { return One{dot(x * scale, x * scale)}; }))[0])};
  }
  const Real mean = average(team.reduce(row.total([&](const auto& x) { return One{sum(x * scale)}; }))[0]);
  const auto second = team.reduce(row.total([&](const auto& x) {
    const auto centred = x * scale - mean;
    return Pack<Real, 2>{dot(centred, centred), sum(centred)};
  }));
  const Real rest = average(second[1]), variance = average(second[0]) - rest * rest;
  return {variance < 0 ? 0 : variance, mean, rest};
}

// `again` is the same row, read from memory, so that the rare branch costs the usual one no registers.
template <class Real, class Values, class Again>
XPUNORM_INLINE Moments<Real> moments_of(Team<Real>& team, const Values& row, const Again& again, int width,
                                        Real eps) {
  Moments<Real> moments = measure(team, row, width, Real(1));
  const bool overflowed = !(moments.rstd <= std::numeric_limits<Real>::max());
  moments.rstd = inverse_root(moments.rstd + eps);
  // Rare. A team wider than a sub-group has its work-group to itself, so all take the branch or none.
  if (sycl::any_of_group(sub_group(), overflowed)) {
    constexpr Real kShrink = shrink_factor<Real>(), kGrow = 1 / kShrink;
    const Moments<Real> small = measure(team, again, width, kShrink);
    const Real rstd = small.rstd == 0 ? inverse_root(eps) : inverse_root(small.rstd) * kShrink;
    if (overflowed) moments = {rstd, small.mean * kGrow, small.mean_rest * kGrow};
  }
  return moments;
}

// Scales a row of results into 8 bits, and publishes its scale and its largest magnitude.
template <class Real, int E, class Values>
XPUNORM_INLINE void quantise(Team<Real>& team, const Values& row, const Operand<Real, E>& out,
                             const ForwardArgs& args, const Place& place) {
  uint32_t bits = 0;
  row.each([&](const auto& y, int) { repeat<E>([&](int i) { bits = larger(bits, magnitude_bits(y[i])); }); });
  const float largest = team.reduce(Pack<Real, 1>{float_of(bits)}, Max{})[0];
  if (!place.live) return;

  // A zero row gets a scale of one, and no scale is too small to invert.
  const bool given = type::scale() != Type::absent;
  const float own = largest == 0 ? 1 : Max{}(largest * (1 / largest_value(out.type)), 0x1p-126f);
  const float scale = given ? *global<float>(args.scale) : own;
  const Real factor = 1 / scale;
  row.each([&](const auto& y, int column) {
    store_quantised(out.type, out.base, out.start + column, y * factor);
  });

  if (team.lane != 0) return;
  if (!given) global<float>(args.row_scale)[place.index] = scale;
  sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                   sycl::access::address_space::global_space>
      amax(*static_cast<uint32_t*>(args.amax));
  // Reading first keeps most rows off the atomic unit.
  if (magnitude_bits(largest) > amax.load()) amax.fetch_max(magnitude_bits(largest));
}

// E elements per access, and V accesses per work-item; with V = 0 a row of any width is streamed.
template <class Real, int E, int V>
XPUNORM_INLINE void forward(const ForwardArgs& args) {
  using Values = Pack<Real, E>;
  using Tensor = Operand<Real, E>;
  // The planner picks these for quantised outputs, and leaving it out keeps the other images small.
  constexpr bool kCanQuantise = E == 16 || E == 1;

  Team<Real> team;
  const int width = args.space.width;
  const uint32_t groups = option::grouped() ? args.space.groups : 1;
  const Place place(args.space, int64_t(group_id() / groups) * option::slots() + team.slot,
                    group_id() % groups);
  const Columns<E> columns(0, team.lane, team.lanes, width);

  const Tensor input{type::input(), args.input, place.offset(args.input_strides)};
  const Tensor residual{type::residual(), args.residual, place.offset(args.residual_strides)};
  const Tensor gate{type::gate(), args.gate, place.offset(args.gate_strides)};
  const Tensor out{type::out(), args.out, place.offset(args.out_strides)};
  const Tensor residual_out{type::residual_out(), args.residual_out, place.offset(args.residual_out_strides)};
  const int64_t group_start = option::grouped() ? place.group * width : 0;
  const Tensor weight{type::weight(), args.weight, group_start};
  const Tensor bias{type::bias(), args.bias, group_start};
  const Tensor input_bias{type::input_bias(), args.input_bias, group_start};

  const auto read_source = [&](int, int column) {
    Values x = input[column];
    if (input_bias) x = x + input_bias[column];
    if (residual) x = x + residual[column];
    x = round_to(type::source(), x);
    if (gate && option::gate_first()) x = x * Activation(gate[column]).value();
    return x;
  };
  const auto source = make_row<V>(columns, read_source);

  const Moments<Real> moments =
      moments_of(team, source, make_row<0>(columns, read_source), width, real_of<Real>(args.eps));
  if (type::stats() != Type::absent && place.live && team.lane == 0) moments.store(args.stats, place.index);

  const auto result = make_row<V>(columns, [&](int v, int column) {
    const Values x = source.at(v, column);
    // Not earlier: a streamed row is read again, and in place this overwrites the residual.
    if (residual_out && place.live && (V == 0 || columns.inside(v))) residual_out.put(column, x);
    Values y = round_to(type::normalised(), moments.normalise(x));
    if (weight) y = round_to(type::product(), y * with_offset(weight[column], args.weight_offset));
    if (bias) y = y + bias[column];
    if (gate && !option::gate_first()) y = y * Activation(gate[column]).value();
    return y;
  });

  if (kCanQuantise && is_quantised(out.type)) {
    quantise(team, result, out, args, place);
  } else if (place.live) {
    result.each([&](const Values& y, int column) { out.put(column, y); });
  }
}

}  // namespace xpunorm
