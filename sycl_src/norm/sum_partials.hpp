// Adds the rows of the backward's `partials`, in a fixed order, into the summed gradients.
#pragma once

#include "common/memory.hpp"

namespace xpunorm {

// A work-group takes option::lanes() columns of one segment of one gradient, in option::slots() slices of
// their partial sums.
template <class Real>
XPUNORM_INLINE void sum_partials(const SumArgs& args) {
  constexpr int kInFlight = 8;
  const int lanes = option::lanes(), slices = option::slots();
  const int lane = uint32_t(local_id()) % lanes, slice = uint32_t(local_id()) / lanes;
  const uint32_t tiles = divide_up(args.columns, lanes);
  const uint32_t plane = group_id() / tiles, segments = option::segmented() ? args.segments : 1;
  const int gradient = plane / segments, column = group_id() % tiles * lanes + lane;
  Global<Real>* partials = global<Real>(args.partials) + int64_t(plane) * args.blocks * args.columns +
                           smaller(column, args.columns - 1);

  Real total = 0;
  XPUNORM_NO_UNROLL
  for (int first = slice; first < args.blocks; first += kInFlight * slices) {
    total += sum(generate<kInFlight>([&](int i) {
      const int block = first + i * slices;
      const Real value = partials[int64_t(smaller(block, args.blocks - 1)) * args.columns];
      return block < args.blocks ? value : 0;
    }));
  }

  Local<Real>* exchange = local_array<Real, kMaxGroup>();
  exchange[local_id()] = total;
  barrier();
  if (slice != 0 || column >= args.columns) return;
  for (int other = 1; other < slices; ++other) total += exchange[other * lanes + lane];

  const int64_t index = int64_t(plane % segments) * args.columns + column;
  int position = 0;  // counts the wanted gradients, in their order in `partials`
  const auto offer = [&](Type type, void* base) XPUNORM_LAMBDA {
    if (type != Type::absent && position++ == gradient) store(type, base, index, Pack<Real, 1>{total});
  };
  offer(type::grad_weight(), args.grad_weight);
  offer(type::grad_bias(), args.grad_bias);
  offer(type::grad_input_bias(), args.grad_input_bias);
  offer(type::grad_input_scale(), args.grad_input_scale);
  offer(type::grad_modulation_scale(), args.grad_modulation_scale);
  offer(type::grad_modulation_shift(), args.grad_modulation_shift);
}

}  // namespace xpunorm
