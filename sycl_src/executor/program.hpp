// A program, as _runtime/native_program.py describes it. It does what the two functions that
// _runtime/executor.py writes do.
#pragma once

#include "executor/formulas.hpp"
#include "executor/launch.hpp"
#include "executor/tensor.hpp"

namespace xpunorm {

inline constexpr int kMaxTensors = 64;

// What one call works on. The operands are the first tensors.
struct Frame {
  int64_t registers[kMaxRegisters];
  Object tensors[kMaxTensors];

  Object numbers(const std::vector<int64_t>& sources) const {
    return make_tuple(sources.size(), [&](int at) {
      return Object::own(PyLong_FromUnsignedLongLong(registers[sources[at]]));
    });
  }
};

// One of a frame's tensors.
struct Named {
  Object name;
  int64_t tensor, address;  // `address` is a register's index, or -1 if no launch reads it

  void read(Items items) { items.into(name, tensor, address); }

  void set(Frame& frame, Object value) const {
    if (address >= 0) frame.registers[address] = address_of(value);
    frame.tensors[tensor] = std::move(value);
  }
};

inline Object dictionary(const std::vector<Named>& all, const Frame& frame) {
  Object made = Object::own(PyDict_New());
  for (const Named& each : all) checked(PyDict_SetItem(made, each.name, frame.tensors[each.tensor]));
  return made;
}

struct Allocate {
  Named target;
  std::vector<int64_t> sizes, strides;  // registers
  Object dtype;

  void read(Items items) { items.into(target, sizes, strides, dtype); }
};

// Work in torch's own ops.
struct Compute {
  Object function;
  std::vector<Named> operands, results;

  void read(Items items) { items.into(function, operands, results); }

  void run(Frame& frame) const {
    const Object made = call(function, dictionary(operands, frame));
    for (const Named& each : results) each.set(frame, Object::own(PyObject_GetItem(made, each.name)));
  }
};

// One thing that a program does. Exactly one of these vectors has an item.
struct Action {
  std::vector<Allocate> allocate;
  std::vector<Compute> compute;
  std::vector<Launch> launch;

  void read(Items items) { items.into(allocate, compute, launch); }
};

struct Program {
  static constexpr const char* kName = "xpunorm.Program";
  Device device;
  std::vector<Operand> operands;
  std::vector<Step> guards, formulas;
  std::vector<int64_t> arguments;  // the registers that `formulas` start from
  Object allocator;
  std::vector<Action> actions;
  std::vector<Named> results;

  void read(Items items) {
    items.into(device, operands, guards, formulas, arguments, allocator, actions, results);
  }

  // Returns whether the program serves the frame's operands. One that has no strides, or no storage, is left
  // for Python to report.
  bool match(Frame& frame) const {
    try {
      for (size_t at = 0; at < operands.size(); ++at) {
        if (!operands[at].load(frame.tensors[at], device, frame.registers)) return false;
      }
      if (!run(guards, frame.registers)) return false;
      for (size_t at = 0; at < operands.size(); ++at) {
        if (!operands[at].has_memory(frame.tensors[at], frame.registers)) return false;
      }
      return true;
    } catch (const Raised&) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
      PyErr_Clear();
      return false;
    }
  }

  // Runs the program, and returns a dict of its results.
  Object execute(Frame& frame) const {
    if (!run(formulas, frame.registers))
      raise(PyExc_OverflowError, "xpunorm: a tensor's sizes are too large");
    for (const Action& action : actions) {
      for (const Allocate& each : action.allocate) {
        each.target.set(frame,
                        call(allocator, frame.numbers(each.sizes), frame.numbers(each.strides), each.dtype));
      }
      for (const Compute& each : action.compute) each.run(frame);
      for (const Launch& each : action.launch) each.run(frame.registers);
    }
    return dictionary(results, frame);
  }

  void take(PyObject* tensors, Frame& frame) const {
    for (size_t at = 0; at < operands.size(); ++at) {
      frame.tensors[at] = Object::own(PyObject_GetItem(tensors, operands[at].name));
    }
  }
};

}  // namespace xpunorm
