// A queue such as torch makes for an XPU stream.
#include <sycl/sycl.hpp>

extern "C" __attribute__((visibility("default"))) sycl::queue* gpu_queue() {
  return new sycl::queue(sycl::gpu_selector_v, sycl::property::queue::in_order());
}
