// Wine 8 has no bcryptprimitives.dll, from which every extension that is written in Rust takes this function.

#include <windows.h>

extern "C" BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG size);  // RtlGenRandom

extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T size) {
  return SystemFunction036(buffer, size);
}
