// The native executor: a CPython extension that runs finished programs. It plans nothing.

#include "executor/shortcuts.hpp"

namespace xpunorm {
namespace {

using Arguments = PyObject* const*;

// Wraps `Body` as a Python function of `Count` arguments. Its `self` is a capsule, or the module.
template <int Count, Object (*Body)(PyObject*, Arguments)>
PyMethodDef method(const char* name) {
  PyObject* (*const guarded)(PyObject*, Arguments, Py_ssize_t) = [](PyObject* self, Arguments args,
                                                                    Py_ssize_t count) -> PyObject* {
    try {
      if (count != Count) raise(PyExc_TypeError, "xpunorm's executor got a wrong number of arguments");
      return Body(self, args).release();
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(guarded)), METH_FASTCALL, nullptr};
}

Object match(PyObject* self, Arguments args) {
  const Program& program = in_capsule<Program>(self);
  Frame frame;
  program.take(args[0], frame);
  return program.match(frame) ? frame.numbers(program.arguments) : Object::share(Py_None);
}

Object execute(PyObject* self, Arguments args) {
  const Program& program = in_capsule<Program>(self);
  Frame frame;
  program.take(args[0], frame);
  for (size_t at = 0; at < program.arguments.size(); ++at) {
    frame.registers[program.arguments[at]] = to_address(item(args[1], at));
  }
  return program.execute(frame);
}

Object call_public(PyObject* self, Arguments args) {
  return call_function(in_capsule<Shortcuts>(self), args[0], args[1], args[2]);
}

PyMethodDef of_a_program[] = {method<1, match>("match"), method<2, execute>("execute")};
PyMethodDef of_the_shortcuts = method<3, call_public>("call");

// Returns the Python functions `match` and `execute`, whose `__self__` is the program.
Object make_program(PyObject*, Arguments args) {
  const Object program = make_capsule<Program>(args[0]);
  return make_tuple(
      2, [&](int at) { return Object::own(PyCFunction_NewEx(of_a_program + at, program, nullptr)); });
}

Object make_shortcut(PyObject*, Arguments args) { return make_capsule<Shortcut>(args[0]); }

// Returns the Python function `call(function, args, kwargs)`, which takes a shortcut if it knows one.
Object make_caller(PyObject*, Arguments args) {
  return Object::own(PyCFunction_NewEx(&of_the_shortcuts, make_capsule<Shortcuts>(args[0]), nullptr));
}

PyMethodDef methods[] = {method<1, make_program>("program"),
                         method<1, make_shortcut>("shortcut"),
                         method<1, make_caller>("caller"),
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "xpunorm_executor", nullptr, -1, methods};

Object make_module() {
  names = intern_names();
  Object module = Object::own(PyModule_Create(&definition));
  checked(PyModule_AddIntConstant(module, "MAX_REGISTERS", kMaxRegisters));
  checked(PyModule_AddIntConstant(module, "MAX_TENSORS", kMaxTensors));
  checked(PyModule_AddIntConstant(module, "MAX_BLOCK", kMaxBlock));
  checked(PyModule_AddIntConstant(module, "MAX_PARAMETERS", kMaxParameters));
  return module;
}

}  // namespace
}  // namespace xpunorm

PyMODINIT_FUNC PyInit_xpunorm_executor() {
  try {
    return xpunorm::make_module().release();
  } catch (const xpunorm::Raised&) {
    return nullptr;
  }
}
