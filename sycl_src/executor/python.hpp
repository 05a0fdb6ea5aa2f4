// What the executor needs of Python, all from the limited API, so that one build serves every version.
#pragma once

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <new>
#include <utility>
#include <vector>

namespace xpunorm {

struct Raised {};  // thrown once Python's error has been set

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw Raised{};
}

// One reference to an object, or none.
class Object {
  PyObject* object_ = nullptr;
  explicit Object(PyObject* object) : object_(object) {}

 public:
  Object() = default;
  Object(Object&& other) noexcept : object_(other.release()) {}
  Object& operator=(Object other) {
    std::swap(object_, other.object_);
    return *this;
  }
  // At exit, Python ends a daemon thread by unwinding its stack, without the GIL.
  ~Object() {
    if (object_ && Py_IsInitialized()) Py_DECREF(object_);
  }

  // Takes over what a function of Python's API returned: a new reference, or null after an error.
  static Object own(PyObject* object) { return object ? Object(object) : throw Raised{}; }
  static Object share(PyObject* object) { return own(Py_XNewRef(object)); }

  operator PyObject*() const { return object_; }
  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
};

template <class... Arguments>
Object call(PyObject* function, const Arguments&... arguments) {
  return Object::own(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

inline Object attribute(PyObject* object, PyObject* name) {
  return Object::own(PyObject_GetAttr(object, name));
}

// A method without arguments. Looking it up and calling it through Python takes as long as its work, so
// where it is written in C, its function is kept for the first few types that it is called on.
class Method {
  struct Known {
    PyObject* type;  // never released, so that no other type gets its address
    PyCFunction function;
  };
  static constexpr int kMaxTypes = 4;
  Known known_[kMaxTypes] = {};
  int count_ = 0;  // read and written only under the GIL
  PyObject* name_;

  // Returns the method's C function, or null if it must be called through Python.
  PyCFunction function_for(PyObject* object) {
    PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    for (int at = 0; at < count_; ++at) {
      if (known_[at].type == type) return known_[at].function;
    }
    if (count_ == kMaxTypes) return nullptr;
    // It is looked up on the type, since what one object holds under that name says nothing of the others.
    const Object method = attribute(type, name_);
    PyCFunction function = nullptr;
    if (Py_IS_TYPE(method, &PyMethodDescr_Type)) {
      const Object bound = Object::own(PyObject_CallMethod(method, "__get__", "O", object));
      if (PyCFunction_GetFlags(bound) == METH_NOARGS) function = PyCFunction_GetFunction(bound);
    }
    // Another thread may have taken the last place during those calls.
    if (count_ < kMaxTypes) known_[count_++] = {Py_NewRef(type), function};
    return function;
  }

 public:
  Method(PyObject* name = nullptr) : name_(name) {}

  Object operator()(PyObject* object) {
    const PyCFunction function = function_for(object);
    return Object::own(function ? function(object, nullptr)
                                : PyObject_CallMethodObjArgs(object, name_, nullptr));
  }
};

inline int checked(int status) { return status < 0 ? throw Raised{} : status; }
inline bool is_true(PyObject* object) { return checked(PyObject_IsTrue(object)); }

inline int64_t to_integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  return value == -1 && PyErr_Occurred() ? throw Raised{} : value;
}

// An address may have its top bit set, as those of an Intel GPU do. Its register then holds the same bits.
inline int64_t to_address(PyObject* object) {
  const int64_t value = PyLong_AsUnsignedLongLongMask(object);
  return value == -1 && PyErr_Occurred() ? throw Raised{} : value;
}

inline Py_ssize_t length(PyObject* tuple) { return checked(PyTuple_Size(tuple)); }

inline PyObject* item(PyObject* tuple, Py_ssize_t at) {
  PyObject* found = PyTuple_GetItem(tuple, at);
  return found ? found : throw Raised{};
}

template <class Make>
Object make_tuple(Py_ssize_t count, Make make) {
  Object tuple = Object::own(PyTuple_New(count));
  for (Py_ssize_t at = 0; at < count; ++at) PyTuple_SetItem(tuple, at, make(at).release());
  return tuple;
}

// Takes a tuple's items in turn. Descriptions come as tuples, with their items in the order of a struct's.
class Items {
  PyObject* tuple_;
  Py_ssize_t next_ = 0;

 public:
  explicit Items(PyObject* tuple) : tuple_(tuple) {}

  template <class T>
  T next() {
    return read(item(tuple_, next_++), static_cast<T*>(nullptr));
  }

  template <class... T>
  void into(T&... members) {
    ((members = next<T>()), ...);
  }

 private:
  static int64_t read(PyObject* object, int64_t*) { return to_address(object); }
  static Object read(PyObject* object, Object*) { return Object::share(object); }

  template <class T>
  static std::vector<T> read(PyObject* tuple, std::vector<T>*) {
    std::vector<T> all;
    for (Items items(tuple); items.next_ < length(tuple);) all.push_back(items.next<T>());
    return all;
  }

  template <class T>
  static T read(PyObject* tuple, T*) {
    T made;
    made.read(Items(tuple));
    return made;
  }
};

// A capsule that owns a T, which is read from its description.
template <class T>
Object make_capsule(PyObject* description) {
  T made;
  made.read(Items(description));
  const auto destroy = [](PyObject* capsule) {
    delete static_cast<T*>(PyCapsule_GetPointer(capsule, T::kName));
  };
  return Object::own(PyCapsule_New(new T(std::move(made)), T::kName, destroy));
}

template <class T>
const T& in_capsule(PyObject* capsule) {
  void* found = PyCapsule_GetPointer(capsule, T::kName);
  if (!found) throw Raised{};
  return *static_cast<const T*>(found);
}

}  // namespace xpunorm
