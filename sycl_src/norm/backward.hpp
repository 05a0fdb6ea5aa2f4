// The backward of every norm. With g = dy * w:  dx = rstd * (g - mean(g) - xhat * mean(g * xhat)).
//
// A work-group keeps one tile of columns and walks down the rows, so the summed gradients add up
// in its registers, and it writes them once.
#pragma once

#include "norm/next_row.hpp"
#include "norm/steps.hpp"
#include "norm/sums.hpp"

namespace xpunorm {

// Calls body(0) ... body(V - 1). For SPIR-V the driver unrolls the loop, which keeps the images small. For
// PTX it is written out, since DPC++ unrolls no large body.
template <int V, class Body>
XPUNORM_INLINE void each_vector(Body body) {
  if constexpr (kSubGroup == 32) {
    repeat_inline<V>(body);
  } else {
    repeat<V>(body);
  }
}

template <class Real, int E, int V, Family F>
XPUNORM_INLINE void backward(const BackwardArgs& args, const RotationArgs& tables = {},
                             uint32_t id = group_id()) {
  using Values = Pack<Real, E>;
  using Tensor = OperandOf<F, Real, E>;
  using Sum = Gradient<Tensor, Real, E, V>;
  using has = Has<F>;
  using Act = Gate<Real, E, has::kGelu>;

  Team<Real> team;
  const Phase phase = has::statistics() ? Phase(option::phase()) : Phase::whole;
  const int width = args.space.width;
  const uint32_t tiles = has::statistics() && phase == Phase::whole ? 1 : args.tiles;
  const uint32_t groups = option::grouped() ? args.space.groups : 1;
  // Tiles vary fastest, then groups, so that neighbouring work-groups read neighbouring memory.
  // NVIDIA's assembler keeps a register for a remainder by 1, which a 64-bit column needs.
  const int tile = id % tiles, group = Columns<E>::kWide && !option::grouped() ? 0 : id / tiles % groups;
  const int block = id / tiles / groups;
  const Columns<E> columns(tile * team.lanes * E * V, team.lane, team.lanes, width);

  const Tensor weight{only_if(has::kWeight, type::weight()), args.weight, group * width};
  const Tensor bias{only_if(has::kNorm, type::bias()), args.bias, group * width};
  const Tensor input_bias{type::input_bias(), args.input_bias, group * width};
  const Real inverse_width = 1 / Real(width);
  // A wide row is read twice, since it and the summed gradients do not both fit in the registers.
  const bool reread = has::kNorm && V >= 4 && E > 1 && option::reread();
  constexpr int kReadAhead = 3;  // vectors are read this far ahead, since no load moves past a store
  const bool gate_first = has::kNorm && option::gate_first();
  Sum grad_weight(only_if(has::kWeight, type::grad_weight()), args.grad_weight);
  Sum grad_bias(only_if(has::kNorm, type::grad_bias()), args.grad_bias);
  Sum grad_input_bias(only_if(has::kSum, type::grad_input_bias()), args.grad_input_bias);
  Sum grad_input_scale(only_if(has::kSum, type::grad_input_scale()), args.grad_input_scale,
                       Summing(option::summing_input_scale()));
  Sum grad_scale(only_if(has::kNorm, type::grad_modulation_scale()), args.grad_modulation_scale,
                 Summing(option::summing_modulation_scale()));
  Sum grad_shift(only_if(has::kNorm, type::grad_modulation_shift()), args.grad_modulation_shift,
                 Summing(option::summing_modulation_shift()));

  struct Inputs {
    Tensor grad_out, grad_residual_out, source, gate, input;
    Broadcast<Real, E> input_scale, scale;
  };
  const auto inputs_at = [&](const Place& place) XPUNORM_LAMBDA {
    return Inputs{
        {type::grad_out(), args.grad_out, place.offset(args.grad_out_strides)},
        {only_if(has::kNorm, type::grad_residual_out()), args.grad_residual_out,
         place.offset(args.grad_residual_out_strides)},
        {type::source(), args.source, place.offset(args.source_strides)},
        {only_if(has::kGate, type::gate()), args.gate, place.offset(args.gate_strides)},
        {only_if(bool(grad_input_scale), type::input()), args.input, place.offset(args.input_strides)},
        {only_if(has::kSum, type::input_scale()), args.input_scale, place.offset(args.input_scale_strides),
         bool(option::flat_input_scale())},
        {only_if(has::kNorm, type::modulation_scale()), args.modulation_scale,
         place.offset(args.modulation_scale_strides), bool(option::flat_modulation_scale())}};
  };
  const auto read_if = [&](bool wanted, const auto& tensor) XPUNORM_LAMBDA {
    return wanted && tensor ? generate<V>([&](int v) { return tensor[columns[v]]; }) : Pack<Values, V>{};
  };

  const RowWalk walk(args, block);
  // The local memory holds the next row, and at the end serves to add up the teams' sums.
  constexpr bool kCanStage = kSubGroup == 32 && has::kNorm && E == 8 && V <= kMostStaged;
  Local<Real>* const memory = local_array<Real, kCanStage ? kMaxStagedBytes / 4 : kMaxSharedGroup * E>();
  const bool staged = kCanStage && option::staged();
  const std::conditional_t<kCanStage, NextRow<V>, NoNextRow> next_row(memory, weight, columns);
  const auto request_for = [&](int64_t first) XPUNORM_LAMBDA {
    const Place place = walk.place(first + team.slot, group);
    const Inputs in = inputs_at(place);
    return Request<Tensor>{first < walk.count, in.source, in.grad_out, args.stats, place.index};
  };
  if constexpr (kCanStage) {
    if (staged) next_row.ask(request_for(walk.first));
  }
  const auto weight_at = [&](int v) XPUNORM_LAMBDA {
    if constexpr (kCanStage) {
      if (staged) return next_row.weight(v);
    }
    return weight[columns[v]];
  };

  XPUNORM_NO_UNROLL
  for (int64_t first = walk.first; first < walk.count; first += walk.stride) {
    const Place place = walk.place(first + team.slot, group);
    const Inputs in = inputs_at(place);
    const Tensor grad_input{type::grad_input(), args.grad_input, place.index * width};
    const Tensor grad_residual{only_if(has::kNorm, type::grad_residual()), args.grad_residual,
                               place.index * width};
    const Tensor grad_gate{type::grad_gate(), args.grad_gate, place.index * width};
    auto moments =
        has::statistics() && !staged ? Moments<Real>::load(args.stats, place.index) : Moments<Real>{1};

    // All loads come before any use, so that they are in flight together. With `early`, so do the loads whose
    // use is far off, and those that a store would hold back.
    const bool early = option::early(), early_scale = early && grad_scale.stores_each_row();
    auto xhat = read_if(!reread && !staged && (has::statistics() || in.gate), in.source),
         g = read_if(!reread && !staged, in.grad_out);
    const auto grad_sums = read_if(early, in.grad_residual_out), inputs = read_if(early, in.input);
    const auto scales = read_if(early_scale, in.scale);
    const auto fetch_next = [&]() XPUNORM_LAMBDA {
      const Place later = walk.place(first + team.slot + walk.stride * (option::prefetch() + staged), group);
      const Inputs next = inputs_at(later);
      if (has::statistics()) Moments<Real>::prefetch_row(args.stats, later.index);
      // With single elements, one for each lane reaches every line of the tile.
      repeat<E == 1 ? 1 : V>([&](int v) {
        if (reread && v >= V / 2) return;  // all of it would push this row out of the cache
        const Column column = E == 1 ? smaller((tile * team.lanes + team.lane) * V, width - 1) : columns[v];
        next.source.prefetch_at(column);
        if (!staged) next.grad_out.prefetch_at(column);  // with it, too many bytes would be in flight
        next.gate.prefetch_at(column);
        next.input.prefetch_at(column);
        if (phase != Phase::measure) next.grad_residual_out.prefetch_at(column);
      });
    };
    if constexpr (kCanStage) {
      if (staged) next_row.take(xhat, g, moments, request_for(first + walk.stride));
    }
    if (option::prefetch() && !reread) fetch_next();

    // Turns the source into xhat, the normalised value, and dy into g. The first time, it also adds to the
    // gradients of the operands that it passes.
    const auto prepare = [&](int v, Values& xhat, Values& g, bool first_time) XPUNORM_LAMBDA {
      const Column column = columns[v];
      const bool adds_gradients = first_time && place.live;
      const Values w = weight ? with_offset(weight_at(v), args.weight_offset) : filled<E>(Real(1));
      if (has::kNorm && option::from_output()) {
        if (bias) xhat = xhat - bias[column];
        xhat = xhat * generate<E>([&](int e) { return reciprocal(w[e]); });
      } else if (has::statistics()) {
        if (in.gate && gate_first) xhat = xhat * Act(in.gate[column]).value();
        xhat = moments.normalise(xhat);
      }
      const auto weighted = [&]() XPUNORM_LAMBDA {
        return bias ? multiply_add(xhat, w, bias[column]) : xhat * w;
      };
      if constexpr (has::kRotation) g = RowTables<Real, E>(tables, place)[column].backward(g);
      if (grad_shift && adds_gradients) grad_shift.add(place, columns, v, g);
      if (grad_scale && adds_gradients) grad_scale.add(place, columns, v, g, weighted());
      if (in.scale)
        g = g * ((early_scale ? scales[v] : in.scale[column]) + real_of<Real>(args.modulation_offset));
      if (in.gate && !gate_first) {
        const Act activation(in.gate[column]);
        if (phase != Phase::measure && adds_gradients && columns.inside(v)) {
          grad_gate.put(column, g * weighted() * activation.slope());
        }
        g = g * activation.value();
      }
      if (adds_gradients) {
        grad_weight.add(place, columns, v, g, xhat);
        grad_bias.add(place, columns, v, g);
      }
      g = g * w;
    };
    const auto read = [&](int v)
                          XPUNORM_LAMBDA { xhat[v] = in.source[columns[v]], g[v] = in.grad_out[columns[v]]; };
    Pack<Real, 2> sums = {};
    each_vector<V>([&](int v) {
      if (reread) read(v);
      prepare(v, xhat[v], g[v], true);
      if (columns.inside(v)) sums = sums + Pack<Real, 2>{dot(g[v], xhat[v]), sum(g[v])};
    });

    // this arrives while the row is read again, from the cache
    if (option::prefetch() && reread) fetch_next();

    Global<Real>* row_sums = global<Real>(args.row_sums) + place.index * tiles * 2;
    if (phase == Phase::apply) {
      sums = {};
      XPUNORM_NO_UNROLL
      for (uint32_t i = team.lane; i < tiles; i += team.lanes) {
        sums = sums + Pack<Real, 2>{row_sums[2 * i], row_sums[2 * i + 1]};
      }
    }
    if (has::statistics()) {
      sums = option::center() ? team.reduce(sums) : Pack<Real, 2>{team.reduce(Pack<Real, 1>{sums[0]})[0], 0};
    }
    if (phase == Phase::measure) {
      if (place.live && team.lane == 0) repeat<2>([&](int i) { row_sums[2 * tile + i] = sums[i]; });
      continue;
    }

    const auto held = g;
    if (reread) repeat < V<kReadAhead ? V : kReadAhead>(read);
    each_vector<V>([&](int v) {
      const Column column = columns[v];
      if (reread) {
        if (v + kReadAhead < V) read(v + kReadAhead);
        prepare(v, xhat[v], g[v], false);
        if (Reread(option::reread()) == Reread::source) g[v] = held[v];
      }
      Values dx = g[v];
      if (has::statistics()) {
        dx = multiply_add(xhat[v], filled<E>(-sums[0] * inverse_width), dx);
        if (option::center()) dx = dx - sums[1] * inverse_width;
        dx = dx * moments.rstd;
      }
      if (in.grad_residual_out) dx = dx + (early ? grad_sums[v] : in.grad_residual_out[column]);
      if (!place.live || !columns.inside(v)) return;
      if (in.gate && gate_first) {
        const Act activation(in.gate[column]);
        grad_gate.put(column, dx * in.source[column] * activation.slope());
        dx = dx * activation.value();
      }
      const Values grad_sum = dx;
      if (in.input_scale) dx = dx * in.input_scale[column];
      if (has::kSum && option::input_factor()) dx = dx * real_of<Real>(args.input_factor);
      if (grad_input_scale) {
        Values x = early ? inputs[v] : in.input[column];
        if (input_bias) x = x + input_bias[column];
        grad_input_scale.add(place, columns, v, grad_sum, x);
      }
      grad_input_bias.add(place, columns, v, dx);
      grad_input.put(column, dx);
      if (grad_residual) grad_residual.put(column, grad_sum);
    });
    grad_input_scale.end_row(team, place, tile, tiles);
    grad_scale.end_row(team, place, tile, tiles);
    grad_shift.end_row(team, place, tile, tiles);
  }

  const int64_t row_width = int64_t(groups) * width;
  typename Sum::Destinations destinations{args, memory, block * row_width + group * width,
                                          args.blocks * row_width};
  const auto finish = [&](auto&... each) XPUNORM_LAMBDA { (each.finish(team, columns, destinations), ...); };
  finish(grad_weight, grad_bias, grad_input_bias, grad_input_scale, grad_scale, grad_shift);
}

template <class Real, int E, int V, Family F>
XPUNORM_INLINE void backward(const BackwardSides& sides) {
  on_q_or_k(sides, [](const BackwardArgs& args, const RotationArgs& tables, uint32_t id) {
    backward<Real, E, V, F>(args, tables, id);
  });
}

}  // namespace xpunorm
