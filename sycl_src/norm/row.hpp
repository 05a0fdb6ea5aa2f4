// Where a row lies, and how a team walks along it.
#pragma once

#include "common/memory.hpp"
#include "common/reduce.hpp"

namespace xpunorm {

// Locates one group of one row. A team past the last row repeats that row and stores nothing, so that every
// work-item reaches every barrier.
struct Place {
  bool live;
  int group;
  int64_t index;  // among all groups of all rows
  int64_t inner;
  uint32_t middle = 0, outer = 0;

  XPUNORM_INLINE Place(const Space& space, int64_t row, int group)
      : live(row < space.rows), group(group), inner(live ? row : space.rows - 1) {
    index = option::grouped() ? inner * space.groups + group : inner;
    if (option::strided()) {
      // The division can be 32-bit, since the host copies a view that has 2^31 rows or more.
      const uint32_t above = uint32_t(inner) / space.inner;
      inner = uint32_t(inner) - above * space.inner;
      outer = above / space.middle;
      middle = above - outer * space.middle;
    }
  }

  XPUNORM_INLINE int64_t offset(const Strides& strides) const {
    int64_t offset = inner * strides.inner;
    if (option::strided()) offset += outer * strides.outer + middle * strides.middle;
    if (option::grouped()) offset += group * strides.group;
    return offset;
  }
};

// A lane's share of a row: vectors of E elements, `lanes` vectors apart, so that neighbours read
// neighbouring memory. Past the end a lane rereads the last vector, which needs no branch.
template <int E>
struct Columns {
  // With a 32-bit `first`, NVIDIA's assembler issues some loads of a modulated backward late, which costs a
  // tenth of its time. With smaller vectors, 64 bits are the slower.
  static constexpr bool kWide = E >= 8 && sizeof(Column) > sizeof(int);
  std::conditional_t<kWide, Column, int> first;
  int stride, width;

  XPUNORM_INLINE Columns(int start, int lane, int lanes, int width)
      : first(start + lane * E), stride(lanes * E), width(width) {}
  XPUNORM_INLINE bool inside(int v) const { return v < option::full() || first + v * stride < width; }
  XPUNORM_INLINE Column operator[](int v) const { return inside(v) ? first + v * Column(stride) : width - E; }
};

// A lane's values make(v, column) for one row. They are held in registers if V > 0, and made again on each
// pass if V is 0.
template <int E, int V, class Make>
class Row {
  using Value = decltype(std::declval<Make>()(0, 0));
  const Columns<E> columns_;
  const Make make_;
  Value held_[V ? V : 1];

 public:
  XPUNORM_INLINE Row(Columns<E> columns, Make make) : columns_(columns), make_(make) {
    repeat<V>([&](int v) { [[clang::always_inline]] held_[v] = make_(v, columns_[v]); });
  }

  XPUNORM_INLINE Value at(int v, Column column) const {
    if constexpr (V > 0) {
      return held_[v];
    } else {
      [[clang::always_inline]] return make_(v, column);
    }
  }

  // Calls visit(value, column) for each of this lane's vectors inside the row.
  template <class Visit>
  XPUNORM_INLINE void each(Visit visit) const {
    if constexpr (V > 0) {
      repeat<V>([&](int v) {
        if (columns_.inside(v)) [[clang::always_inline]]
          visit(held_[v], columns_[v]);
      });
    } else {
      // Every lane takes the loop the same number of times, which the CPU's compiler needs to vectorise it.
      int start = 0;
      XPUNORM_NO_UNROLL
      for (; start + columns_.stride <= columns_.width; start += columns_.stride) {
        [[clang::always_inline]] visit(at(0, start + columns_.first), start + columns_.first);
      }
      const int last = start + columns_.first;
      if (last < columns_.width) [[clang::always_inline]]
        visit(at(0, last), last);
    }
  }

  // Returns this lane's sum of terms(value), which is a Pack.
  template <class Terms>
  XPUNORM_INLINE auto total(Terms terms) const {
    decltype(terms(held_[0])) total = {};
    if constexpr (V > 0) {
      each([&](const Value& x, int) { total = total + terms(x); });
    } else {
      // A lane may add 65,536 terms here, so it carries the rounding error along (Kahan).
      constexpr int kInFlight = E == 1 ? 4 : 1;
      auto lost = total;
      int start = 0;
      XPUNORM_NO_UNROLL
      for (; start + kInFlight * columns_.stride <= columns_.width; start += kInFlight * columns_.stride) {
        const auto parts = generate<kInFlight>(
            [&](int i) XPUNORM_LAMBDA { return terms(at(0, start + i * columns_.stride + columns_.first)); });
        const auto term = sum(parts) - lost, next = total + term;
        lost = next - total - term;
        total = next;
      }
      XPUNORM_NO_UNROLL
      for (int column = start + columns_.first; column < columns_.width; column += columns_.stride) {
        lost = lost - terms(at(0, column));
      }
      total = total - lost;
    }
    return total;
  }
};

template <int V, int E, class Make>
XPUNORM_INLINE Row<E, V, Make> make_row(Columns<E> columns, Make make) {
  return {columns, make};
}

}  // namespace xpunorm
