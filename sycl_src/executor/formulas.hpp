// A program's formulas and guards, as instructions on an array of integer registers.
#pragma once

#include <algorithm>

#include "executor/python.hpp"

namespace xpunorm {

inline constexpr int kMaxRegisters = 1024;

// The order is that of OPERATORS in _runtime/native_program.py. A comparison is a guard, and has no result.
enum class Operator : int64_t {
  constant,
  add,
  multiply,
  divide,
  remainder,
  least,
  most,
  equal,
  unequal,
  below,
  at_least
};

struct Step {
  Operator op;
  int64_t result, left, right;  // indices of registers, but for a constant `left` is the value itself

  void read(Items items) {
    op = Operator(items.next<int64_t>());
    items.into(result, left, right);
  }

  // Returns false if a guard fails, or if the result is not what Python's would be.
  bool run(int64_t* registers) const {
    int64_t& out = registers[result];
    if (op == Operator::constant) return out = left, true;
    const int64_t a = registers[left], b = registers[right];
    switch (op) {
      case Operator::add: return !__builtin_add_overflow(a, b, &out);
      case Operator::multiply: return !__builtin_mul_overflow(a, b, &out);
      case Operator::divide: return b > 0 && (out = a / b - (a % b < 0), true);
      case Operator::remainder: return b > 0 && (out = a % b + (a % b < 0 ? b : 0), true);
      case Operator::least: return out = std::min(a, b), true;
      case Operator::most: return out = std::max(a, b), true;
      case Operator::equal: return a == b;
      case Operator::unequal: return a != b;
      case Operator::below: return a < b;
      default: return a >= b;
    }
  }
};

inline bool run(const std::vector<Step>& steps, int64_t* registers) {
  return std::all_of(steps.begin(), steps.end(), [&](const Step& step) { return step.run(registers); });
}

}  // namespace xpunorm
