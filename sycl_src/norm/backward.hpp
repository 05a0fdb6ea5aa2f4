// The backward of every norm. With g = dy * w:  dx = rstd * (g - mean(g) - xhat * mean(g * xhat)).
//
// A work-group keeps one tile of columns and walks down the rows, so the parameter gradients add up
// in its registers. It writes them once, as one row of `partials`.
#pragma once

#include "norm/row.hpp"
#include "norm/steps.hpp"

namespace xpunorm {

// Adds one gradient over the work-group's teams, in slot order, and stores it from `start` on.
template <class Real, int E, int V>
XPUNORM_INLINE void store_partial(const Team<Real>& team, const Columns<E>& columns, Local<Real>* exchange,
                                  Pack<Pack<Real, E>, V> totals, void* partials, int64_t start) {
  repeat<V>([&](int v) {
    if (option::slots() > 1) {
      barrier();
      repeat<E>([&](int e) { exchange[e * kMaxSharedGroup + local_id()] = totals[v][e]; });
      barrier();
      XPUNORM_NO_UNROLL
      for (int slot = 1; team.slot == 0 && slot < option::slots(); ++slot) {
        repeat<E>(
            [&](int e) { totals[v][e] += exchange[e * kMaxSharedGroup + slot * team.lanes + team.lane]; });
      }
    }
    constexpr Type kType = sizeof(Real) == 8 ? Type::float64 : Type::float32;
    if (team.slot == 0 && columns.inside(v)) store(kType, partials, start + columns[v], totals[v]);
  });
}

template <class Real, int E, int V>
XPUNORM_INLINE void backward(const BackwardArgs& args) {
  using Values = Pack<Real, E>;
  using Tensor = Operand<Real, E>;

  Team<Real> team;
  const Phase phase = Phase(option::phase());
  const int width = args.space.width;
  const uint32_t tiles = phase == Phase::whole ? 1 : args.tiles;
  const uint32_t groups = option::grouped() ? args.space.groups : 1;
  // Tiles vary fastest, then groups, so that neighbouring work-groups read neighbouring memory.
  const int tile = group_id() % tiles, group = group_id() / tiles % groups,
            block = group_id() / tiles / groups;
  const Columns<E> columns(tile * team.lanes * E * V, team.lane, team.lanes, width);

  const Tensor weight{type::weight(), args.weight, group * width};
  const Tensor bias{type::bias(), args.bias, group * width};
  const Real inverse_width = 1 / Real(width);
  const bool wants_weight = type::grad_weight() != Type::absent,
             wants_bias = type::grad_bias() != Type::absent;
  const bool wants_input_bias = type::grad_input_bias() != Type::absent;
  Pack<Values, V> grad_weight = {}, grad_bias = {}, grad_input_bias = {};

  struct Inputs {
    Tensor grad_out, grad_residual_out, source, gate;
  };
  const auto inputs_at = [&](const Place& place) XPUNORM_LAMBDA {
    return Inputs{
        {type::grad_out(), args.grad_out, place.offset(args.grad_out_strides)},
        {type::grad_residual_out(), args.grad_residual_out, place.offset(args.grad_residual_out_strides)},
        {type::source(), args.source, place.offset(args.source_strides)},
        {type::gate(), args.gate, place.offset(args.gate_strides)}};
  };

  const int64_t stride = int64_t(args.blocks) * option::slots();
  XPUNORM_NO_UNROLL
  for (int64_t first = int64_t(block) * option::slots(); first < args.space.rows; first += stride) {
    const Place place(args.space, first + team.slot, group);
    const Inputs in = inputs_at(place);
    const Tensor grad_input{type::grad_input(), args.grad_input, place.index * width};
    const Tensor grad_residual{type::grad_residual(), args.grad_residual, place.index * width};
    const Tensor grad_gate{type::grad_gate(), args.grad_gate, place.index * width};
    const Moments<Real> moments = Moments<Real>::load(args.stats, place.index);

    // All loads come before any use, so that they are in flight together.
    auto xhat = generate<V>([&](int v) { return in.source[columns[v]]; });
    auto g = generate<V>([&](int v) { return in.grad_out[columns[v]]; });
    Pack<Values, V> early = {};
    if (in.grad_residual_out && option::early())
      early = generate<V>([&](int v) { return in.grad_residual_out[columns[v]]; });
    if (option::prefetch()) {
      const Inputs next =
          inputs_at(Place(args.space, first + team.slot + stride * option::prefetch(), group));
      repeat<V>([&](int v) {
        next.source.fetch_soon(columns[v]);
        next.grad_out.fetch_soon(columns[v]);
        next.gate.fetch_soon(columns[v]);
        if (phase != Phase::measure) next.grad_residual_out.fetch_soon(columns[v]);
      });
    }

    Pack<Real, 2> sums = {};
    repeat<V>([&](int v) {
      const int column = columns[v];
      const Values w = weight ? with_offset(weight[column], args.weight_offset) : filled<E>(Real(1));
      if (option::from_output()) {
        if (bias) xhat[v] = xhat[v] - bias[column];
        xhat[v] = xhat[v] * generate<E>([&](int e) { return reciprocal(w[e]); });
      } else {
        if (in.gate && option::gate_first()) xhat[v] = xhat[v] * Activation(in.gate[column]).value();
        xhat[v] = moments.normalise(xhat[v]);
      }
      if (in.gate && !option::gate_first()) {
        const Activation activation(in.gate[column]);
        if (phase != Phase::measure && place.live && columns.inside(v)) {
          const Values y = bias ? multiply_add(xhat[v], w, bias[column]) : xhat[v] * w;
          grad_gate.put(column, g[v] * y * activation.slope());
        }
        g[v] = g[v] * activation.value();
      }
      if (place.live) {
        if (wants_weight) grad_weight[v] = multiply_add(g[v], xhat[v], grad_weight[v]);
        if (wants_bias) grad_bias[v] = grad_bias[v] + g[v];
      }
      g[v] = g[v] * w;
      if (columns.inside(v)) sums = sums + Pack<Real, 2>{dot(g[v], xhat[v]), sum(g[v])};
    });

    Global<Real>* row_sums = global<Real>(args.row_sums) + place.index * tiles * 2;
    if (phase == Phase::apply) {
      sums = {};
      XPUNORM_NO_UNROLL
      for (uint32_t i = team.lane; i < tiles; i += team.lanes) {
        sums = sums + Pack<Real, 2>{row_sums[2 * i], row_sums[2 * i + 1]};
      }
    }
    sums = option::center() ? team.reduce(sums) : Pack<Real, 2>{team.reduce(Pack<Real, 1>{sums[0]})[0], 0};
    if (phase == Phase::measure) {
      if (place.live && team.lane == 0) repeat<2>([&](int i) { row_sums[2 * tile + i] = sums[i]; });
      continue;
    }

    repeat<V>([&](int v) {
      const int column = columns[v];
      Values dx = multiply_add(xhat[v], filled<E>(-sums[0] * inverse_width), g[v]);
      if (option::center()) dx = dx - sums[1] * inverse_width;
      dx = dx * moments.rstd;
      if (in.grad_residual_out) dx = dx + (option::early() ? early[v] : in.grad_residual_out[column]);
      if (!place.live || !columns.inside(v)) return;
      if (in.gate && option::gate_first()) {
        const Activation activation(in.gate[column]);
        grad_gate.put(column, dx * in.source[column] * activation.slope());
        dx = dx * activation.value();
      }
      if (wants_input_bias) grad_input_bias[v] = grad_input_bias[v] + dx;
      grad_input.put(column, dx);
      if (grad_residual) grad_residual.put(column, dx);
    });
  }

  // `partials` is (gradient, block, column), and holds only the gradients that are wanted.
  Local<Real>* exchange = local_array<Real, kMaxSharedGroup * E>();
  const int64_t row_width = int64_t(groups) * width;
  int64_t start = block * row_width + group * width;
  const auto finish = [&](const Pack<Values, V>& totals) XPUNORM_LAMBDA {
    store_partial(team, columns, exchange, totals, args.partials, start);
    start += args.blocks * row_width;
  };
  if (wants_weight) finish(grad_weight);
  if (wants_bias) finish(grad_bias);
  if (wants_input_bias) finish(grad_input_bias);
}

}  // namespace xpunorm
