// On NVIDIA, the backward's next row can wait in local memory. A multiprocessor holds only a few teams, which
// would otherwise all idle while their rows arrive.
#pragma once

#include "norm/steps.hpp"
#ifdef __NVPTX__
#include "common/copies.hpp"
#endif

namespace xpunorm {

// Where a row's tensors and statistics lie.
template <class Tensor>
struct Request {
  bool wanted;  // false after the work-group's last row
  Tensor source, grad_out;
  const void* stats;
  int64_t index;
};

// Holds a row of 16-bit elements. The planner works out how much of the local memory that takes.
template <int V>
class NextRow;

// Stands in for it in the images that lack its code.
struct NoNextRow {
  XPUNORM_INLINE NoNextRow(const auto&...) {}
};

#ifdef __NVPTX__
template <int V>
class NextRow {
  static constexpr int E = 8, kWords = E / 2, kStatsWords = 4;
  using Tensor = Operand<float, E>;
  using Access = Packed<2, E>::Access;
  using Words = Pack<uint32_t, kWords>;

  const Columns<E> columns_;
  const int items_ = option::lanes() * option::slots();
  // The lanes that are in both one team and one sub-group share a copy of the statistics.
  const uint32_t sharing_ = smaller(option::lanes(), kSubGroup);
  Local<Access>* const vectors_;  // this work-item's, each `items_` after the last
  Local<float>* const stats_;
  // The weight stays in registers, since a load of it would queue behind the copies.
  const Type weight_type_;
  Pack<Words, V> weight_ = {};

  static XPUNORM_INLINE void meet() { asm volatile("bar.warp.sync -1;" ::: "memory"); }  // of the sub-group

  static XPUNORM_INLINE Pack<float, E> widened(Type type, Words words) {
    // This keeps the compiler from widening any sooner, which would take twice the registers.
    repeat<kWords>([&](int i) { asm volatile("" : "+r"(words[i])); });
    return generate<E>([&](int e) { return unpack(type, words, e); });
  }

 public:
  XPUNORM_INLINE NextRow(Local<float>* memory, const Tensor& weight, const Columns<E>& columns)
      : columns_(columns),
        vectors_((Local<Access>*)memory + local_id()),
        stats_(memory + 2 * V * items_ * kWords + local_id() / sharing_ * kStatsWords),
        weight_type_(weight.type) {
    if (option::staged() && weight)
      repeat<V>([&](int v) { weight_[v] = Packed<2, E>::read(weight.from(), weight.index(columns[v])); });
  }

  XPUNORM_INLINE Pack<float, E> weight(int v) const { return widened(weight_type_, weight_[v]); }

  XPUNORM_INLINE void ask(const Request<Tensor>& row) const {
    if (!row.wanted) return;
    const auto copy = [&](const Tensor& tensor, int v, int to) XPUNORM_LAMBDA {
      start_copy(vectors_ + to * items_, global<uint16_t>(tensor.from()) + tensor.index(columns_[v]));
    };
    repeat<V>([&](int v) { copy(row.source, v, v), copy(row.grad_out, v, V + v); });
    const int count = Moments<float>::count(), own = local_id() % sharing_;
    if (own < count) start_word_copy(stats_ + own, global<float>(row.stats) + count * row.index + own);
    close_copies();
  }

  // Waits for the row that was asked for, and at once asks for `next` in its place.
  XPUNORM_INLINE void take(Pack<Pack<float, E>, V>& source, Pack<Pack<float, E>, V>& grad_out,
                           Moments<float>& moments, const Request<Tensor>& next) const {
    await_copies<0>();
    meet();
    const auto words = generate<2 * V>([&](int at) {
      const Access access = vectors_[at * items_];
      return generate<kWords>([&](int i) { return uint32_t(access[i]); });
    });
    moments.rstd = stats_[0];
    if (option::center()) moments.mean = stats_[1], moments.mean_rest = stats_[2];
    meet();
    ask(next);
    source = generate<V>([&](int v) { return widened(next.source.type, words[v]); });
    grad_out = generate<V>([&](int v) { return widened(next.grad_out.type, words[V + v]); });
  }
};
#endif

}  // namespace xpunorm
