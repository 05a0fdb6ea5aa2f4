// Reads what a program asks of a tensor. No library of torch's is linked, so one build serves every torch.
#pragma once

#include <algorithm>

#include "executor/python.hpp"

namespace xpunorm {

// The parts of DLPack's ABI, version 1, that are used.
struct DlTensor {
  char* data;
  int32_t device_type, device_index, rank;
  uint32_t dtype;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};
struct DlExchange {
  uint32_t major, minor;
  void *previous, *allocate, *to_managed, *from_managed;
  int (*describe)(void* tensor, DlTensor* out);
};

struct Names {
  PyObject *shape, *device, *dtype, *requires_grad;
  Method stride, data_ptr, storage_offset, untyped_storage, nbytes, is_neg;
};

inline Names intern_names() {
  const auto name = [](const char* text) { return Object::own(PyUnicode_InternFromString(text)).release(); };
  return {name("shape"),  name("device"),   name("dtype"),          name("requires_grad"),
          name("stride"), name("data_ptr"), name("storage_offset"), name("untyped_storage"),
          name("nbytes"), name("is_neg")};
}

inline Names names;

inline int64_t address_of(PyObject* tensor) { return to_address(names.data_ptr(tensor)); }

struct Device {
  Object object;
  int64_t type, index;                   // as DLPack has them
  const DlExchange* exchange = nullptr;  // without it, tensors are read through their attributes

  void read(Items items) {
    Object capsule;
    items.into(object, type, index, capsule);
    if (capsule == Py_None) return;
    exchange = static_cast<const DlExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (!exchange) throw Raised{};
    if (exchange->major != 1 || !exchange->describe) exchange = nullptr;
  }
};

// A tensor that a program takes. Its numbers go to the registers: the address, the sizes, then the strides.
struct Operand {
  Object name, dtype;
  int64_t element_bytes, rank, first_register;

  void read(Items items) { items.into(name, dtype, element_bytes, rank, first_register); }

  // Reads the tensor's numbers into the registers. Returns false if it has another dtype, device or rank.
  bool load(PyObject* tensor, const Device& device, int64_t* registers) const {
    int64_t *const address = registers + first_register, *const sizes = address + 1,
                   *const strides = sizes + rank;
    if (attribute(tensor, names.dtype).get() != dtype.get()) return false;
    if (device.exchange) {
      DlTensor found;
      if (device.exchange->describe(tensor, &found)) throw Raised{};
      if (found.rank != rank || found.device_type != device.type) return false;
      if (device.index >= 0 && found.device_index != device.index) return false;
      std::copy_n(found.sizes, rank, sizes);
      std::copy_n(found.strides, rank, strides);
      *address = std::count(sizes, strides, 0) ? 0 : uintptr_t(found.data) + found.byte_offset;
      return true;
    }
    const Object shape = attribute(tensor, names.shape);
    if (length(shape) != rank) return false;
    if (!checked(PyObject_RichCompareBool(attribute(tensor, names.device), device.object, Py_EQ)))
      return false;
    const Object steps = names.stride(tensor);
    for (int dim = 0; dim < rank; ++dim) {
      sizes[dim] = to_integer(item(shape, dim)), strides[dim] = to_integer(item(steps, dim));
    }
    *address = address_of(tensor);
    return true;
  }

  // Returns false if it is negated lazily, has no memory at all, or has had its storage freed. See
  // _runtime/memory.py.
  bool has_memory(PyObject* tensor, const int64_t* registers) const {
    const int64_t *const address = registers + first_register, *const sizes = address + 1,
                         *const strides = sizes + rank;
    if (is_true(names.is_neg(tensor))) return false;
    if (std::count(sizes, strides, 0)) return true;
    const int64_t offset = to_integer(names.storage_offset(tensor));
    __int128 end = offset + 1;
    for (int dim = 0; dim < rank; ++dim) end += __int128(sizes[dim] - 1) * strides[dim];
    const int64_t held = to_integer(names.nbytes(names.untyped_storage(tensor)));
    return *address != offset * element_bytes && end * element_bytes <= held;
  }
};

}  // namespace xpunorm
