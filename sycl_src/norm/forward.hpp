// The forward of every norm: load (scale, add, gate), reduce, scale (weight, bias, gate, modulate, rotate),
// store (quantise).
#pragma once

#include <limits>

#include "norm/quantise.hpp"
#include "norm/steps.hpp"

namespace xpunorm {

// Returns the moments of row * scale, with the variance in the place of rstd.
template <bool kCanCenter, class Real, class Values>
XPUNORM_INLINE Moments<Real> measure(Team<Real>& team, const Values& row, int width, Real scale) {
  const Real count = width, inverse = reciprocal(count);
  // One refinement makes the quotient exact where it can be, so a constant row centres to zero.
  const auto average = [&](Real total) XPUNORM_LAMBDA {
    const Real rough = total * inverse;
    return (total - rough * count) * inverse + rough;
  };
  using One = Pack<Real, 1>;
  if (!kCanCenter || !option::center()) {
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

// Returns the row's moments. If its squares overflow, it is measured again at a smaller scale. `again` is the
// same row, read from memory, so that this rare branch costs the usual one no registers.
template <bool kCanCenter, class Real, class Values, class Again>
XPUNORM_INLINE Moments<Real> moments_of(Team<Real>& team, const Values& row, const Again& again, int width,
                                        Real eps) {
  Moments<Real> moments = measure<kCanCenter>(team, row, width, Real(1));
  const bool overflowed = !(moments.rstd <= std::numeric_limits<Real>::max());
  moments.rstd = inverse_root(moments.rstd + eps);
  // A team wider than a sub-group has its work-group to itself, so all its work-items take this branch or
  // none.
  if (sycl::any_of_group(sub_group(), overflowed)) [[unlikely]] {
    constexpr Real kShrink = shrink_factor<Real>(), kGrow = 1 / kShrink;
    const Moments<Real> small = measure<kCanCenter>(team, again, width, kShrink);
    const Real rstd = small.rstd == 0 ? inverse_root(eps) : inverse_root(small.rstd) * kShrink;
    if (overflowed) moments = {rstd, small.mean * kGrow, small.mean_rest * kGrow};
  }
  return moments;
}

// A vector has E elements, and a work-item holds V vectors. With V = 0, a row of any width is streamed.
template <class Real, int E, int V, Family F>
XPUNORM_INLINE void forward(const ForwardArgs& args, const RotationArgs& tables = {},
                            uint32_t id = group_id()) {
  using Values = Pack<Real, E>;
  // On an H100, this makes RoPE 8% faster with two vectors, and 4% slower with one.
  constexpr bool kOneRopeAddress = V > 1;
  using Tensor = OperandOf<F, Real, E, kOneRopeAddress>;
  using has = Has<F>;
  using Act = Gate<Real, E, has::kGelu>;
  // The planner picks these vector sizes for quantised outputs, so the other images can leave that code out.
  constexpr bool kCanQuantise = has::kNorm && (E == 16 || E == 1);

  Team<Real> team;
  const int width = args.space.width;
  // With no statistics to share, several work-groups each take a tile of a wide row.
  const uint32_t tiles = F == Family::elementwise ? args.tiles : 1;
  // The division by `groups` has a branch of its own, since NVIDIA's assembler would keep a division by 1,
  // and the first load waits for it.
  const uint32_t row_block = option::grouped() ? id / tiles / args.space.groups : id / tiles;
  const Place place(args.space, int64_t(row_block) * option::slots() + team.slot,
                    option::grouped() ? id / tiles - row_block * args.space.groups : 0);
  const Columns<E> columns(id % tiles * team.lanes * E * V, team.lane, team.lanes, width);

  const Tensor input{type::input(), args.input, place.offset(args.input_strides)};
  const Tensor residual{only_if(has::kSum, type::residual()), args.residual,
                        place.offset(args.residual_strides)};
  const Tensor gate{only_if(has::kGate, type::gate()), args.gate, place.offset(args.gate_strides)};
  const Tensor out{type::out(), args.out, place.offset(args.out_strides)};
  const Tensor residual_out{only_if(has::kNorm, type::residual_out()), args.residual_out,
                            place.offset(args.residual_out_strides)};
  const int64_t group_start = option::grouped() ? place.group * width : 0;
  const Tensor weight{only_if(has::kWeight, type::weight()), args.weight, group_start};
  const Tensor bias{only_if(has::kNorm, type::bias()), args.bias, group_start};
  const Tensor input_bias{only_if(has::kSum, type::input_bias()), args.input_bias, group_start};
  const Broadcast<Real, E> input_scale(only_if(has::kSum, type::input_scale()), args.input_scale,
                                       place.offset(args.input_scale_strides), option::flat_input_scale());
  const Broadcast<Real, E> scale(only_if(has::kNorm, type::modulation_scale()), args.modulation_scale,
                                 place.offset(args.modulation_scale_strides),
                                 option::flat_modulation_scale());
  const Broadcast<Real, E> shift(only_if(has::kNorm, type::modulation_shift()), args.modulation_shift,
                                 place.offset(args.modulation_shift_strides),
                                 option::flat_modulation_shift());
  const bool gate_first = has::kNorm && option::gate_first();

  const auto read_source = [&](int, Column column) {
    Values x = input[column];
    if (input_bias) x = x + input_bias[column];
    if (input_scale) x = x * input_scale[column];
    if (has::kSum && option::input_factor()) x = x * real_of<Real>(args.input_factor);
    if (residual) x = x + residual[column];
    x = round_to(only_if(has::kNorm, type::source()), x);
    if (gate && gate_first) x = x * Act(gate[column]).value();
    return x;
  };
  const auto source = make_row<V>(columns, read_source);
  const auto angles_at = [&](int, Column column) XPUNORM_LAMBDA {
    if constexpr (has::kRotation)
      return RowTables<Real, E, kOneRopeAddress>(tables, place)[column];
    else
      return 0;
  };
  const auto early_angles = make_row<V>(columns, angles_at);
  const bool early_weight = has::kNorm && V > 0 && option::early();
  const auto early_weights = make_row<V>(
      columns, [&](int, Column column) { return early_weight && weight ? weight[column] : Values{}; });
  // Prefetches a later work-group's row, so that memory is kept busy while this one reduces.
  if (has::kNorm && E > 1 && option::prefetch()) {
    const Place later(args.space, int64_t(row_block) * option::slots() + team.slot + option::prefetch(),
                      place.group);
    const Tensor next{type::input(), args.input, later.offset(args.input_strides)};
    repeat<V>([&](int v) { next.prefetch_at(columns[v]); });
  }

  Moments<Real> moments{1};
  if (has::statistics()) {
    moments = moments_of<has::kNorm>(team, source, make_row<0>(columns, read_source), width,
                                     real_of<Real>(args.eps));
    if (type::stats() != Type::absent && place.live && team.lane == 0) moments.store(args.stats, place.index);
  }

  const auto result = make_row<V>(columns, [&](int v, Column column) {
    Values y = source.at(v, column);
    // The sum is stored only now, since a streamed row is read again, and in place this overwrites the
    // residual.
    if (residual_out && place.live && (V == 0 || columns.inside(v))) residual_out.put(column, y);
    if (has::statistics()) y = round_to(type::normalised(), moments.normalise(y));
    if (weight)
      y = round_to(
          type::product(),
          y * with_offset(early_weight ? early_weights.at(v, column) : weight[column], args.weight_offset));
    if (bias) y = y + bias[column];
    if (gate && !gate_first) y = y * Act(gate[column]).value();
    if (scale) y = y * (scale[column] + real_of<Real>(args.modulation_offset));
    if (shift) y = y + shift[column];
    if constexpr (has::kRotation)
      y = (option::early() ? early_angles.at(v, column) : angles_at(v, column)).forward(y);
    return y;
  });

  if constexpr (kCanQuantise) {
    if (is_quantised(out.type)) return quantise<V>(team, result, columns, out, args, place);
  }
  if (place.live) result.each([&](const Values& y, Column column) { out.put(column, y); });
}

template <class Real, int E, int V, Family F>
XPUNORM_INLINE void forward(const ForwardSides& sides) {
  on_q_or_k(sides, [](const ForwardArgs& args, const RotationArgs& tables, uint32_t id) {
    forward<Real, E, V, F>(args, tables, id);
  });
}

}  // namespace xpunorm
