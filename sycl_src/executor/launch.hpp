// Fills a kernel's argument block and submits it: to the CUDA driver, or to one of the SYCL launchers.
#pragma once

#include <cstring>

#include "executor/python.hpp"

namespace xpunorm {

inline constexpr int kMaxBlock = 4096, kMaxParameters = 128;

// Runs `body` without the GIL, since a wait, or a full queue, must not hold up other threads.
template <class Body>
auto without_gil(Body body) {
  PyThreadState* const state = PyEval_SaveThread();
  const auto result = body();
  PyEval_RestoreThread(state);
  return result;
}

// Has the fields of `CudaTarget` in _core/direct.py.
struct CudaTarget {
  int64_t launch, get_context, push_context, pop_context, context, function, shared_bytes;
  std::vector<int64_t> parameters;

  void read(Items items) {
    items.into(launch, get_context, push_context, pop_context, context, function, shared_bytes, parameters);
  }

  int submit(char* block, unsigned groups, unsigned group_size, int64_t stream) const {
    using Size = unsigned;
    using Launch = int (*)(int64_t, Size, Size, Size, Size, Size, Size, Size, int64_t, void**, void**);
    void* pointers[kMaxParameters];
    for (size_t at = 0; at < parameters.size(); ++at) pointers[at] = block + parameters[at];
    int64_t current = 0;
    reinterpret_cast<int (*)(int64_t*)>(get_context)(&current);
    const bool switches = current != context;  // on a new thread, or with another device current
    if (const int status = switches ? reinterpret_cast<int (*)(int64_t)>(push_context)(context) : 0)
      return status;
    const int status = reinterpret_cast<Launch>(launch)(function, groups, 1, 1, group_size, 1, 1,
                                                        shared_bytes, stream, pointers, nullptr);
    if (switches) reinterpret_cast<int (*)(int64_t*)>(pop_context)(&current);
    return status;
  }
};

// One launch on a sycl::queue. Each way of submitting it returns null, or a message.
struct Submission {
  int64_t queue, kernel;
  const char* block;
  size_t size, groups, group_size;
  bool wait;
};

// Has the fields of `OwnSubmit` in _core/direct.py.
struct OwnSubmit {
  int64_t submit;

  void read(Items items) { items.into(submit); }

  const char* operator()(const Submission& s) const {
    using Submit = const char* (*)(int64_t, int64_t, const char*, size_t, size_t, size_t, int);
    return reinterpret_cast<Submit>(submit)(s.queue, s.kernel, s.block, s.size, s.groups, s.group_size,
                                            s.wait);
  }
};

// Has the fields of `DpctlSubmit` in _core/direct.py.
struct DpctlSubmit {
  int64_t create_argument, delete_argument, submit, wait, delete_event, argument_kind;
  Object refusal;
  const char* message;

  void read(Items items) {
    items.into(create_argument, delete_argument, submit, wait, delete_event, argument_kind, refusal);
    if (!(message = PyBytes_AsString(refusal))) throw Raised{};
  }

  const char* operator()(const Submission& s) const {
    using Take = void (*)(void*);
    using Range = const size_t*;
    using Submit =
        void* (*)(int64_t, int64_t, void**, const int*, size_t, Range, Range, size_t, void*, size_t);
    void* argument = reinterpret_cast<void* (*)(const char*, size_t)>(create_argument)(s.block, s.size);
    const int kind = argument_kind;
    const size_t items = s.groups * s.group_size;
    void* const event = reinterpret_cast<Submit>(submit)(s.kernel, s.queue, &argument, &kind, 1, &items,
                                                         &s.group_size, 1, nullptr, 0);
    reinterpret_cast<Take>(delete_argument)(argument);
    if (!event) return message;
    if (s.wait) reinterpret_cast<Take>(wait)(event);
    reinterpret_cast<Take>(delete_event)(event);
    return nullptr;
  }
};

// Is `QueueTarget` in _core/direct.py.
struct QueueTarget {
  std::vector<OwnSubmit> own;  // one of these two has one item
  std::vector<DpctlSubmit> dpctl;
  int64_t wait;
  Object kernel_for;
  mutable int64_t last_queue = 0, last_kernel = 0;  // read and written only under the GIL

  void read(Items items) { items.into(own, dpctl, wait, kernel_for); }

  const char* submit(const char* block, size_t size, size_t groups, size_t group_size,
                     PyObject* queue) const {
    const int64_t address = to_address(queue);
    if (address != last_queue) last_kernel = to_address(call(kernel_for, queue)), last_queue = address;
    const Submission submission{address, last_kernel, block, size, groups, group_size, wait != 0};
    return without_gil([&] { return own.empty() ? dpctl[0](submission) : own[0](submission); });
  }
};

// A number of the argument block that differs from call to call.
struct Field {
  int64_t offset, bytes, least, most, source;  // `source` is the index of a register

  void read(Items items) { items.into(offset, bytes, least, most, source); }

  void write(char* block, int64_t value) const {
    if (value < least || value > most)
      raise(PyExc_OverflowError, "xpunorm: a size is too large for its kernel");
    std::memcpy(block + offset, &value, bytes);  // little-endian
  }
};

struct Launch {
  // `constants` is the argument block with its fields zero. The other two are functions.
  Object constants, stream, fail;
  std::vector<Field> fields;
  int64_t groups, group_size;       // `groups` is the index of a register
  std::vector<CudaTarget> on_cuda;  // one of these two has one item
  std::vector<QueueTarget> on_queue;

  void read(Items items) {
    items.into(constants, stream, fail, fields, groups, group_size, on_cuda, on_queue);
  }

  void run(const int64_t* registers) const {
    alignas(16) char block[kMaxBlock];
    const size_t size = PyBytes_Size(constants);
    std::memcpy(block, PyBytes_AsString(constants), size);
    for (const Field& field : fields) field.write(block, registers[field.source]);
    const int64_t count = registers[groups];
    if (count == 0) return;
    if (count > INT32_MAX) raise(PyExc_OverflowError, "xpunorm: a launch has too many work-groups");
    const Object current = call(stream);
    for (const CudaTarget& target : on_cuda) {
      const int64_t handle = to_address(current);
      if (const int status = without_gil([&] { return target.submit(block, count, group_size, handle); })) {
        call(fail, Object::own(PyLong_FromLong(status)));
      }
    }
    for (const QueueTarget& target : on_queue) {
      if (const char* message = target.submit(block, size, count, group_size, current)) {
        call(fail, Object::own(PyBytes_FromString(message)));
      }
    }
  }
};

}  // namespace xpunorm
