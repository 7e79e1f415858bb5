#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace octavo {
namespace {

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
  std::vector<InstructionSet> sets{{"portable", &portable_kernels, false}};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &avx2_kernels, false});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    sets.push_back({"avx512", &avx512_kernels, false});
#endif
#if defined(OCTAVO_HAS_avx512_bf16)
  if (__builtin_cpu_supports("avx512bf16")) {
    // The dot product has twice float32's rate on AMD's cores, and half of it on Intel's.
    sets.push_back({"avx512_bf16", &avx512_bf16_kernels, bool(__builtin_cpu_is("amd"))});
#if defined(OCTAVO_HAS_amx)
    if (enable_amx()) sets.push_back({"amx", &amx_kernels, true});
#endif
  }
#endif
  return {sets.rbegin(), sets.rend()};
}

}  // namespace octavo
