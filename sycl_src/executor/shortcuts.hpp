// Takes a public function's arguments straight to a program. _runtime/shortcuts.py says when that is right.
#pragma once

#include <string>

#include "executor/program.hpp"

namespace xpunorm {

// Where an operand is among the tensors of the arguments.
struct Source {
  Object name;
  int64_t leaf;

  void read(Items items) { items.into(name, leaf); }
};

struct Shortcut {
  static constexpr const char* kName = "xpunorm.Shortcut";
  Object function;                // kept, since its address is in the key
  Object program;                 // a capsule
  std::vector<int64_t> operands;  // indices of the call's tensor arguments, in the program's order
  std::vector<Source> tensors;    // in the order of the function's own dict
  Object finish;                  // takes that dict and the program's arguments, and gives the results
  int64_t is_direct;              // `finish` would only run the program
  Object returned;

  void read(Items items) { items.into(function, program, operands, tensors, finish, is_direct, returned); }
};

struct Shortcuts {
  static constexpr const char* kName = "xpunorm.Shortcuts";
  Object table, learn, watchers, is_grad_enabled;
  std::vector<Object> tensor_types, sequence_types;
  Object dtype_type;
  std::vector<Object> stops, facts;  // functions

  void read(Items items) {
    items.into(table, learn, watchers, is_grad_enabled, tensor_types, sequence_types, dtype_type, stops,
               facts);
  }
};

// A call, as bytes that are equal only for equal arguments of the same types, with the tensors left out.
class Key {
  static constexpr int kMaxDepth = 3;
  const Shortcuts& known_;
  const bool has_gradients_;

  template <class T>
  bool put(T value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return true;
  }

  bool put(const char* text, Py_ssize_t size) {
    if (!text) return PyErr_Clear(), false;
    put(size), bytes.append(text, size);
    return true;
  }

  static bool is_among(PyObject* type, const std::vector<Object>& types) {
    return std::any_of(types.begin(), types.end(), [&](const Object& each) { return each.get() == type; });
  }

 public:
  std::string bytes;
  std::vector<Object> leaves;

  Key(const Shortcuts& known, PyObject* function)
      : known_(known), has_gradients_(is_true(call(known.is_grad_enabled))) {
    bytes.reserve(512), leaves.reserve(16);
    put(function), put(has_gradients_);
  }

  // Adds a value to the key. Returns false for anything but a plain value.
  bool add(PyObject* value, int depth = 0) {
    PyTypeObject* const type = Py_TYPE(value);
    PyObject* const kind = reinterpret_cast<PyObject*>(type);
    if (value == Py_None || type == &PyBool_Type || kind == known_.dtype_type)
      return put(value);  // there is one object for each such value
    if (is_among(kind, known_.tensor_types)) {
      leaves.push_back(Object::share(value));
      return put(intptr_t(has_gradients_ && is_true(attribute(value, names.requires_grad))));
    }
    put(type);
    if (type == &PyFloat_Type) return put(PyFloat_AsDouble(value));
    if (type == &PyBytes_Type) return put(PyBytes_AsString(value), PyBytes_Size(value));
    if (type == &PyLong_Type) {
      int overflow;
      return put(PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (type == &PyUnicode_Type) {
      Py_ssize_t size;
      const char* const text = PyUnicode_AsUTF8AndSize(value, &size);
      return put(text, size);
    }
    if (type == &PyDict_Type && depth == 0) {
      put(PyDict_Size(value));
      PyObject *name, *each;
      for (Py_ssize_t at = 0; PyDict_Next(value, &at, &name, &each);) {
        if (!add(name, 1) || !add(each, 1)) return false;
      }
      return true;
    }
    if (depth == kMaxDepth || !is_among(kind, known_.sequence_types)) return false;
    const Object items = PyTuple_Check(value) ? Object::share(value) : Object::own(PyList_AsTuple(value));
    const Py_ssize_t count = length(items);
    put(count);
    for (Py_ssize_t at = 0; at < count; ++at) {
      if (!add(item(items, at), depth + 1)) return false;
    }
    return true;
  }

  bool add_call(PyObject* args, PyObject* keywords) {
    for (const Object& stop : known_.stops) {
      if (is_true(call(stop))) return false;
    }
    for (const Object& fact : known_.facts) {
      if (!add(call(fact))) return false;
    }
    return add(args) && add(keywords);
  }
};

// Builds what the function returns. `form` is None, a result's name, a tensor argument's index, or a tuple of
// forms, which may be a named one.
inline Object rebuilt(PyObject* form, PyObject* results, const std::vector<Object>& leaves) {
  if (form == Py_None) return Object::share(form);
  if (PyUnicode_Check(form)) return Object::own(PyObject_GetItem(results, form));
  if (PyLong_Check(form)) return Object::share(leaves[to_integer(form)]);
  Object items = make_tuple(length(form), [&](int at) { return rebuilt(item(form, at), results, leaves); });
  if (PyTuple_CheckExact(form)) return items;
  return Object::own(PyObject_Call(reinterpret_cast<PyObject*>(Py_TYPE(form)), items, nullptr));
}

// Makes the call by the shortcut. Returns nothing if its program does not serve these tensors.
inline Object take(const Shortcut& shortcut, const std::vector<Object>& leaves, bool is_watched) {
  const Program& program = in_capsule<Program>(shortcut.program);
  Frame frame;
  for (size_t at = 0; at < shortcut.operands.size(); ++at)
    frame.tensors[at] = Object::share(leaves[shortcut.operands[at]]);
  if (!program.match(frame)) return {};
  if (shortcut.is_direct && !is_watched) return rebuilt(shortcut.returned, program.execute(frame), leaves);
  const Object tensors = Object::own(PyDict_New());
  for (const Source& each : shortcut.tensors) checked(PyDict_SetItem(tensors, each.name, leaves[each.leaf]));
  return rebuilt(shortcut.returned, call(shortcut.finish, tensors, frame.numbers(program.arguments)), leaves);
}

inline Object call_function(const Shortcuts& known, PyObject* function, PyObject* args, PyObject* keywords) {
  Key key(known, function);
  if (!key.add_call(args, keywords)) return Object::own(PyObject_Call(function, args, keywords));
  const Object bytes = Object::own(PyBytes_FromStringAndSize(key.bytes.data(), key.bytes.size()));
  if (PyObject* const found = PyDict_GetItem(known.table, bytes)) {
    const Object alike = Object::share(found);  // which another thread may replace in the table
    const bool is_watched = is_true(known.watchers);
    for (Py_ssize_t at = 0; at < length(alike); ++at) {
      if (Object result = take(in_capsule<Shortcut>(item(alike, at)), key.leaves, is_watched)) return result;
    }
  }
  const Object leaves = make_tuple(key.leaves.size(), [&](int at) { return Object::share(key.leaves[at]); });
  return call(known.learn, function, args, keywords, bytes, leaves);
}

}  // namespace xpunorm
