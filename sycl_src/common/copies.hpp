// NVIDIA's copies to local memory, which bypass the registers.
#pragma once

#include "common/target.hpp"

namespace xpunorm {

// Starts to copy 16 bytes.
template <class Target, class Source>
XPUNORM_INLINE void start_copy(Target* target, Source* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(uint32_t(uintptr_t(target))),
               "l"(source)
               : "memory");
}

XPUNORM_INLINE void start_word_copy(Local<float>* target, Global<float>* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(uint32_t(uintptr_t(target))), "l"(source)
               : "memory");
}

// Makes a group of the copies that were started since the last call.
XPUNORM_INLINE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last `Pending` groups of this work-item.
template <int Pending>
XPUNORM_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace xpunorm
