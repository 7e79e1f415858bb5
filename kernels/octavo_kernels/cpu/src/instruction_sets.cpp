#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(OCTAVO_HAS_arm_dotprod_quantized)
#include <sys/auxv.h>
#endif

namespace octavo {
namespace {

#if defined(OCTAVO_HAS_avx_vnni_quantized)
// Clang's __builtin_cpu_supports knows AVX-VNNI only from version 19 on.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}
#endif

#if defined(OCTAVO_HAS_amx)
// Whether the processor has AMX for bfloat16, and Linux lets this process use its registers.
bool enable_amx() {
  constexpr unsigned kBFloat16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::vector<InstructionSet> runnable_instruction_sets() {
  std::vector<InstructionSet> sets{
      {"portable", &portable_kernels, &portable_quantized_kernels, false}};
#if defined(OCTAVO_HAS_arm_dotprod_quantized)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    sets.push_back({"arm_dotprod", &portable_kernels, &arm_dotprod_quantized_kernels, false});
#endif
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &avx2_kernels, &avx2_quantized_kernels, false});
#if defined(OCTAVO_HAS_avx_vnni_quantized)
  if (__builtin_cpu_supports("avx2") && has_avx_vnni())
    sets.push_back({"avx_vnni", &avx2_kernels, &avx_vnni_quantized_kernels, false});
#endif
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw"))
    sets.push_back({"avx512", &avx512_kernels, &avx512_quantized_kernels, false});
  if (__builtin_cpu_supports("avx512vnni"))
    sets.push_back({"avx512_vnni", &avx512_kernels, &avx512_vnni_quantized_kernels, false});
#endif
#if defined(OCTAVO_HAS_avx512_bf16)
  if (__builtin_cpu_supports("avx512bf16")) {
    const QuantizedKernelTable* quantized = sets.back().quantized_table;
    // The bfloat16 dot product has twice float32's rate on AMD's cores, and half its rate on
    // Intel's.
    sets.push_back({"avx512_bf16", &avx512_bf16_kernels, quantized, bool(__builtin_cpu_is("amd"))});
#if defined(OCTAVO_HAS_amx)
    if (enable_amx()) sets.push_back({"amx", &amx_kernels, quantized, true});
#endif
  }
#endif
  return {sets.rbegin(), sets.rend()};
}

}  // namespace octavo
