// A `realloc` that never frees, to be preloaded.
//
// Intel's CPU runtime (2025.3 and 2026.0) appends to a list while it walks it, in the compiler pass that
// resolves column-major matrix loads. It then reads the list's old buffer, and crashes if that was reused.
#include <malloc.h>

#include <algorithm>
#include <cstring>

extern "C" void* realloc(void* old, size_t bytes) noexcept {
  void* moved = malloc(bytes);
  if (old && moved) std::memcpy(moved, old, std::min(bytes, malloc_usable_size(old)));
  return moved;
}
