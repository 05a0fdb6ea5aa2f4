// A queue and memory such as torch makes on an XPU.
#include <sycl/sycl.hpp>

#pragma GCC visibility push(default)

extern "C" sycl::queue* gpu_queue() {
  return new sycl::queue(sycl::gpu_selector_v, sycl::property::queue::in_order());
}

extern "C" void* device_memory(sycl::queue* queue, size_t bytes) {
  return sycl::aligned_alloc_device(512, bytes, *queue);
}
