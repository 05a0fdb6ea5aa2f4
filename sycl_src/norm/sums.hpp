// The gradients that the backward may have to sum: those of the parameters, and of the broadcast operands.
#pragma once

#include "norm/row.hpp"

namespace xpunorm {

template <class Real>
inline constexpr Type kRealType = sizeof(Real) == 8 ? Type::float64 : Type::float32;

// Adds up one such gradient, in one tile of columns. `Tensor` is the kind of operand that it is stored
// through.
template <class Tensor, class Real, int E, int V>
class Gradient {
  using Values = Pack<Real, E>;
  const Type type_;
  void* const base_;
  const Summing summing_;
  Pack<Values, V> totals_ = {};
  Real row_total_ = 0;

  XPUNORM_INLINE bool is(Summing summing) const { return *this && summing_ == summing; }

 public:
  XPUNORM_INLINE Gradient(Type type, void* base, Summing summing = Summing::all_rows)
      : type_(type), base_(base), summing_(summing) {}
  XPUNORM_INLINE explicit operator bool() const { return type_ != Type::absent; }

  XPUNORM_INLINE bool stores_each_row() const { return is(Summing::none); }

  // Adds a * b as the term for vector v of a live row.
  XPUNORM_INLINE void add(const Place& place, const Columns<E>& columns, int v, const Values& a,
                          const Values& b = filled<E>(Real(1))) {
    if (is(Summing::none)) {
      if (columns.inside(v)) Tensor{type_, base_, place.index * columns.width}.put(columns[v], a * b);
    } else if (is(Summing::along_row)) {
      if (columns.inside(v)) row_total_ += dot(a, b);
    } else if (*this) {
      totals_[v] = multiply_add(a, b, totals_[v]);
    }
  }

  // Stores a gradient that is summed along the row. Every work-item must call this, live or not.
  XPUNORM_INLINE void end_row(Team<Real>& team, const Place& place, int tile, int tiles) {
    if (!is(Summing::along_row)) return;
    const Real total = team.reduce(Pack<Real, 1>{row_total_})[0];
    if (place.live && team.lane == 0) global<Real>(base_)[place.index * tiles + tile] = total;
    row_total_ = 0;
  }

  // Where a work-group's sums go. Both arrays are (gradient, block, column), and hold only the gradients
  // that are summed in that way, so each gradient moves its array's start on.
  struct Destinations {
    const BackwardArgs& args;
    Local<Real>* exchange;
    int64_t start, plane;
    int64_t all_rows = start, segment = start;
  };

  // Adds the sums of the work-group's teams, in slot order, and stores them.
  XPUNORM_INLINE void finish(const Team<Real>& team, const Columns<E>& columns, Destinations& destinations) {
    Tensor target{type_, base_, destinations.start};
    if (is(Summing::all_rows)) {
      target = {kRealType<Real>, destinations.args.partials, destinations.all_rows};
      destinations.all_rows += destinations.plane;
    } else if (is(Summing::segment)) {
      target = {kRealType<Real>, destinations.args.segment_partials, destinations.segment};
      destinations.segment += destinations.plane;
    } else if (!is(Summing::whole_segment)) {
      return;
    }
    repeat<V>([&](int v) {
      if (option::slots() > 1) {
        barrier();
        repeat<E>([&](int e) { destinations.exchange[e * kMaxSharedGroup + local_id()] = totals_[v][e]; });
        barrier();
        XPUNORM_NO_UNROLL
        for (int slot = 1; team.slot == 0 && slot < option::slots(); ++slot) {
          repeat<E>([&](int e) {
            totals_[v][e] += destinations.exchange[e * kMaxSharedGroup + slot * team.lanes + team.lane];
          });
        }
      }
      if (team.slot == 0 && columns.inside(v)) target.put(columns[v], totals_[v]);
    });
  }
};

// The rows that one block of the backward takes: a share of all rows, or of one segment's.
class RowWalk {
  const BackwardArgs& args_;
  int64_t first_row_ = 0;  // of the segment

 public:
  int64_t first, stride, count;

  XPUNORM_INLINE RowWalk(const BackwardArgs& args, uint32_t block) : args_(args), count(args.space.rows) {
    uint32_t pieces = args.blocks;
    if (option::segmented()) {
      const Walk& walk = args.walk;
      const uint32_t segment = block / walk.pieces;
      first_row_ = segment / walk.after * walk.run * walk.after + segment % walk.after;
      block -= segment * walk.pieces;
      pieces = walk.pieces, count = walk.steps;
    }
    first = int64_t(block) * option::slots(), stride = int64_t(pieces) * option::slots();
  }

  XPUNORM_INLINE Place place(int64_t position, int group) const {
    if (!option::segmented()) return {args_.space, position, group};
    const Walk& walk = args_.walk;
    const uint32_t lap = uint32_t(position) / walk.run, within = uint32_t(position) - lap * walk.run;
    const int64_t row = first_row_ + (lap * walk.segments * walk.run + within * walk.after);
    return {args_.space, position < count ? row : args_.space.rows, group};
  }
};

}  // namespace xpunorm
