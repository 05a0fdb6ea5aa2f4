// Loads a SPIR-V image and submits it to a sycl::queue, behind a C ABI. It links no torch library,
// so one build serves every torch that uses the same major version of libsycl.
//
// Each function returns null, or a message that lasts until the thread's next failure.

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <sycl/sycl.hpp>
#include <vector>

#define XPUNORM_API extern "C" __attribute__((visibility("default"))) const char*

namespace {

namespace syclex = sycl::ext::oneapi::experimental;

template <class Body>
const char* guarded(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "the SYCL runtime threw an unknown exception";
  }
  return message.c_str();
}

struct Loaded {
  sycl::context context;
  sycl::device device;
  sycl::kernel kernel;
};

// The loaded kernels are never destroyed, since at exit the runtime may be gone before our destructors run.
auto& loaded = *new std::multimap<std::vector<std::byte>, Loaded>;
std::mutex loaded_lock;

// Our pointers lie inside a struct, where Level Zero does not look for memory to make resident unless it is
// told to. Intel's runtimes tell it, but no specification says that they must.
void allow_indirect_access(const sycl::kernel& kernel) {
  constexpr auto kLevelZero = sycl::backend::ext_oneapi_level_zero;
  constexpr uint32_t kHostDeviceAndShared = 7;
  if (kernel.get_backend() != kLevelZero) return;
  void* loader = dlopen("libze_loader.so.1", RTLD_LAZY | RTLD_NOLOAD);  // the one that made this kernel
  if (!loader) return;
  const auto allow = reinterpret_cast<int (*)(void*, uint32_t)>(dlsym(loader, "zeKernelSetIndirectAccess"));
  if (allow(sycl::get_native<kLevelZero>(kernel), kHostDeviceAndShared)) {
    throw std::runtime_error("Level Zero refused indirect access");
  }
}

Loaded& find_or_build(const sycl::queue& queue, const std::vector<std::byte>& image, const char* entry) {
  const std::lock_guard hold(loaded_lock);
  const sycl::context context = queue.get_context();
  sycl::device device = queue.get_device();
  for (auto [at, end] = loaded.equal_range(image); at != end; ++at) {
    if (at->second.context == context && at->second.device == device) return at->second;
  }
  // It is built for this device alone, since the context may hold another GPU that cannot compile the image.
  auto source = syclex::create_kernel_bundle_from_source(context, syclex::source_language::spirv, image);
  auto bundle = syclex::build(source, std::vector<sycl::device>{device});
  const sycl::kernel kernel = bundle.ext_oneapi_get_kernel(entry);
  allow_indirect_access(kernel);
  return loaded.emplace(image, Loaded{context, device, kernel})->second;
}

}  // namespace

// Makes a queue on Intel's CPU runtime. Another runtime, such as PoCL, may also offer the CPU, and rejects
// the images.
XPUNORM_API xpunorm_cpu_queue(sycl::queue** queue) {
  const auto score = [](const sycl::device& device) {
    const std::string vendor = device.get_platform().get_info<sycl::info::platform::vendor>();
    return device.is_cpu() && vendor.find("Intel") != std::string::npos ? 1 : -1;
  };
  return guarded([&] { *queue = new sycl::queue(score, sycl::property::queue::in_order()); });
}

// Describes the queue's device, with one "key=value" line for each fact that the planner needs.
XPUNORM_API xpunorm_describe(const sycl::queue* queue, const char** text) {
  return guarded([&] {
    namespace info = sycl::info::device;
    thread_local std::string lines;
    const sycl::device device = queue->get_device();
    lines = "name=" + device.get_info<info::name>();
    lines += "\nplatform=" + device.get_platform().get_info<sycl::info::platform::name>();
    lines += "\ndriver=" + device.get_info<info::driver_version>();
    lines += "\ncompute_units=" + std::to_string(device.get_info<info::max_compute_units>());
    lines += "\nmax_group=" + std::to_string(device.get_info<info::max_work_group_size>());
    lines += "\nlocal_memory=" + std::to_string(device.get_info<info::local_mem_size>());
    lines += "\nfloat64=" + std::to_string(device.has(sycl::aspect::fp64));
    lines += "\nmatrix=" + std::to_string(device.has(sycl::aspect::ext_intel_matrix));
    lines += "\nsub_groups=";
    for (const size_t size : device.get_info<info::sub_group_sizes>()) lines += std::to_string(size) + " ";
    *text = lines.c_str();
  });
}

XPUNORM_API xpunorm_load(const sycl::queue* queue, const std::byte* image, size_t size, const char* entry,
                         const sycl::kernel** kernel, size_t* max_group, size_t* sub_group) {
  return guarded([&] {
    namespace info = sycl::info::kernel_device_specific;
    const Loaded& found = find_or_build(*queue, {image, image + size}, entry);
    *kernel = &found.kernel;
    *max_group = found.kernel.get_info<info::work_group_size>(found.device);
    *sub_group = found.kernel.get_info<info::compile_sub_group_size>(found.device);
  });
}

// Launches a kernel. The runtime copies `args` before this returns. Only the CPU queue is waited on: a wait
// on a GPU's would stall the host, and throws during graph capture.
XPUNORM_API xpunorm_submit(sycl::queue* queue, const sycl::kernel* kernel, const void* args, size_t size,
                           size_t groups, size_t group_size, int wait) {
  return guarded([&] {
    sycl::event done = queue->submit([&](sycl::handler& handler) {
      handler.set_arg(0, syclex::raw_kernel_arg(args, size));
      handler.parallel_for(sycl::nd_range<1>(groups * group_size, group_size), *kernel);
    });
    if (wait) done.wait_and_throw();
  });
}
