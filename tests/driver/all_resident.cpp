// Intel's driver, with one call answered here. Without a card it cannot make memory resident, and the second
// Level Zero adapter stops on that. The loader finds every other function in the driver, which this links.
#include <dlfcn.h>
#include <level_zero/ze_ddi.h>

extern "C" ze_result_t zeGetContextProcAddrTable(ze_api_version_t version, ze_context_dditable_t* table) {
  void* drivers_own = dlsym(dlopen("libze_intel_gpu.so.1", RTLD_NOW), __func__);
  const ze_result_t result = reinterpret_cast<ze_pfnGetContextProcAddrTable_t>(drivers_own)(version, table);
  table->pfnMakeMemoryResident = [](auto...) { return ZE_RESULT_SUCCESS; };
  return result;
}
