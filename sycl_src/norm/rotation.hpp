// Rotary position embedding. A pair (a, b) becomes (a * cos_a - b * sin_a, b * cos_b + a * sin_b).
//
// A work-item holds both members of each of its pairs, so nothing passes between work-items, and a rotation
// in place needs no barrier. For that, a vector is made of two runs of a head, and a column only numbers
// the vectors: every tensor of the row is read and written through `PairedOperand`.
#pragma once

#include <limits>

#include "norm/row.hpp"

namespace xpunorm {

// Locates the vector of N elements at some column. It is two runs of N / 2 neighbouring elements.
template <int N>
struct Runs {
  static constexpr int kRun = N / 2;
  int head, first, second;  // the two runs' starts within the head

  XPUNORM_INLINE explicit Runs(int column) {
    const int size = option::head_dim(), half = option::rotary_dim() / 2;
    head = uint32_t(column) / uint32_t(size);
    const int at = uint32_t(column - head * size) / 2;
    if (!option::interleaved()) {  // the rest of the head is cut in two as well
      const bool rotated = 2 * half == size || at < half;
      first = rotated ? at : at + half;
      second = at + (rotated ? half : size / 2);
    } else if (kRun == 1) {
      first = 2 * at, second = first + 1;
    } else {  // each run holds whole pairs
      first = at, second = at + size / 2;
    }
  }

  XPUNORM_INLINE int in_row(int start) const { return head * option::head_dim() + start; }
};

template <class Real, int Run>
XPUNORM_INLINE Pack<Real, 2 * Run> joined(const Pack<Real, Run>& first, const Pack<Real, Run>& second) {
  return generate<2 * Run>([&](int i) { return i < Run ? first[i % Run] : second[i % Run]; });
}

// An `Operand` whose vectors are `Runs`. Those are not a constant apart, so with `kOneAddress` each keeps a
// pointer in registers.
template <class Real, int N, bool kOneAddress>
struct PairedOperand {
  static constexpr int kRun = N / 2;
  Type type;
  void* base;
  int64_t start;

  XPUNORM_INLINE explicit operator bool() const { return type != Type::absent; }
  XPUNORM_INLINE Operand<Real, kRun, kOneAddress> plain() const { return {type, base, start}; }
  XPUNORM_INLINE Pack<Real, N> operator[](int column) const {
    const Runs<N> runs(column);
    return joined(plain()[runs.in_row(runs.first)], plain()[runs.in_row(runs.second)]);
  }
  XPUNORM_INLINE void put(int column, const Pack<Real, N>& x) const {
    const Runs<N> runs(column);
    plain().put(runs.in_row(runs.first), generate<kRun>([&](int i) { return x[i]; }));
    plain().put(runs.in_row(runs.second), generate<kRun>([&](int i) { return x[kRun + i]; }));
  }
  XPUNORM_INLINE void prefetch_at(int column) const {
    const Runs<N> runs(column);
    plain().prefetch_at(runs.in_row(runs.first));
    plain().prefetch_at(runs.in_row(runs.second));
  }
};

// The cosines and sines for one vector, and the rotation by them.
template <class Real, int N>
struct Angles {
  using Values = Pack<Real, N>;
  static constexpr int kRun = N / 2;
  Values cos, sin;  // `sin` has the sign with which an element takes its partner
  bool rotated[2];  // for each run

  static XPUNORM_INLINE Values partners(const Values& x) {
    return option::interleaved() ? generate<N>([&](int i) { return x[i ^ 1]; })
                                 : generate<N>([&](int i) { return x[i ^ kRun]; });
  }
  XPUNORM_INLINE Values where_rotated(const Values& turned, const Values& x) const {
    return generate<N>([&](int i) { return rotated[i / kRun] ? turned[i] : x[i]; });
  }

  XPUNORM_INLINE Values forward(const Values& x) const {
    return where_rotated(multiply_add(x, cos, partners(x) * sin), x);
  }
  XPUNORM_INLINE Values backward(const Values& g) const {
    return where_rotated(multiply_add(g, cos, partners(g * sin)), g);
  }
};

// Reads the tables for one row, and gives the `Angles` at any column.
template <class Real, int N, bool kOneAddress = false>
class RowTables {
  using Values = Pack<Real, N>;
  static constexpr int kRun = N / 2;
  const RotationArgs& args_;
  int64_t cos_start_, sin_start_;
  bool known_ = true;  // false for a position that the tables do not have

  // Returns which pair of its head the vector's pair `j` is.
  static XPUNORM_INLINE int pair(int j, int first, int second) {
    const int woven = kRun == 1 || j < kRun / 2 ? first / 2 + j : second / 2 + j - kRun / 2;
    return option::interleaved() ? woven : first + j;
  }

  // Makes a vector from the values for the pairs' first members and those for their second.
  static XPUNORM_INLINE Values paired(const Pack<Real, kRun>& a, const Pack<Real, kRun>& b) {
    return option::interleaved() ? generate<N>([&](int i) { return i % 2 ? b[i / 2] : a[i / 2]; })
                                 : joined(a, b);
  }

  // Reads a table's value for each element of the runs that start at `first` and `second`.
  static XPUNORM_INLINE Values read(const Operand<Real, kRun, kOneAddress>& values, const Table& table,
                                    int first, int second) {
    if (option::dense_tables()) {
      const auto one = values[first];
      return joined(one, option::per_pair() ? one : values[second]);
    }
    const auto member = [&](int64_t start) XPUNORM_LAMBDA {
      return generate<kRun>([&](int j) {
        return load<Real, 1>(values.type, values.base, start + pair(j, first, second) * table.step)[0];
      });
    };
    const auto a = member(values.start + table.start);
    return paired(a, option::per_pair() ? a : member(values.start + table.start + table.apart));
  }

 public:
  XPUNORM_INLINE RowTables(const RotationArgs& args, const Place& place)
      : args_(args), cos_start_(place.offset(args.cos_strides)), sin_start_(place.offset(args.sin_strides)) {
    if (type::positions() == Type::absent) return;
    const int64_t at = place.offset(args.positions_strides);
    const int64_t position = type::positions() == Type::int32 ? global<int32_t>(args.positions)[at]
                                                              : global<int64_t>(args.positions)[at];
    known_ = uint64_t(position) < uint64_t(args.max_position);
    cos_start_ = known_ ? position * args.cos_table.pitch : 0;
    sin_start_ = known_ ? position * args.sin_table.pitch : 0;
  }

  XPUNORM_INLINE Angles<Real, N> operator[](int column) const {
    const Runs<N> runs(column);
    const auto is_rotated = [](int start) XPUNORM_LAMBDA {
      return option::rotary_dim() == option::head_dim() || start < option::rotary_dim();
    };
    const Values unknown = filled<N>(std::numeric_limits<Real>::quiet_NaN());
    Angles<Real, N> angles{unknown, unknown, {is_rotated(runs.first), is_rotated(runs.second)}};
    if (known_) {
      // A run that is not rotated reads the start of the table, which needs no branch.
      const int first = angles.rotated[0] ? runs.first : 0, second = angles.rotated[1] ? runs.second : 0;
      const int64_t cos_start = cos_start_ + runs.head * args_.cos_strides.group;
      if (option::whole_matrices()) {
        const Operand<Real, 4, kOneAddress> table{type::cos(), args_.cos, cos_start};
        const auto matrices = generate<kRun>([&](int j) { return table[4 * pair(j, first, second)]; });
        const auto entry = [&](int at) XPUNORM_LAMBDA {
          return generate<kRun>([&](int j) { return matrices[j][at]; });
        };
        angles.cos = paired(entry(0), entry(3)), angles.sin = paired(entry(1), entry(2));
      } else {
        angles.cos = read({type::cos(), args_.cos, cos_start}, args_.cos_table, first, second);
        angles.sin = read({type::sin(), args_.sin, sin_start_ + runs.head * args_.sin_strides.group},
                          args_.sin_table, first, second);
      }
    }
    if (option::matrices()) return angles;
    angles.sin = option::interleaved()
                     ? generate<N>([&](int i) { return i % 2 ? angles.sin[i] : -angles.sin[i]; })
                     : generate<N>([&](int i) { return i < kRun ? -angles.sin[i] : angles.sin[i]; });
    return angles;
  }
};

// Calls body(args, tables, work-group) with q's arguments or with k's, whichever this work-group belongs to.
// The two take turns, so that both read a token's tables while those are in cache.
template <class Sides, class Body>
XPUNORM_INLINE void on_q_or_k(const Sides& sides, Body body) {
  uint32_t id = group_id();
  bool is_k = false;
  if (option::with_k()) {
    const uint32_t turn = id / (sides.q_share + sides.k_share);
    const uint32_t within = id - turn * (sides.q_share + sides.k_share);
    is_k = within >= sides.q_share;
    id = is_k ? turn * sides.k_share + within - sides.q_share : turn * sides.q_share + within;
  }
  [[clang::always_inline]] body(pick(is_k, sides.q, sides.k), pick(is_k, sides.q_rotation, sides.k_rotation),
                                id);
}

}  // namespace xpunorm
