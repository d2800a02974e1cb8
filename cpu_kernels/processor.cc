// What this processor can run. The portable build is asked, before another is loaded.
#include "processor.h"

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#if defined(__x86_64__)

// Older compilers have no names for the newer features.
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Features(int page) { __get_cpuid_count(7, page, &eax, &ebx, &ecx, &edx); }
};

bool may_use_tiles() {
  constexpr unsigned kBfloat16 = 1 << 22, kTiles = 1 << 24, kInt8 = 1 << 25, kAll = kBfloat16 | kTiles | kInt8;
  if ((Features(0).edx & kAll) != kAll) return false;
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux saves the registers only for those who ask
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool can_run(std::string_view build) {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // all of them have F16C
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512 = avx512bw && __builtin_cpu_supports("avx512vnni");
  const bool bfloat16 = avx512 && __builtin_cpu_supports("avx512vbmi") && Features(1).eax & 1 << 5;
  if (build == "avx2") return avx2;
  if (build == "avx_vnni") return avx2 && Features(1).eax & 1 << 4;
  if (build == "avx512bw") return avx512bw;
  if (build == "avx512") return avx512;
  if (build == "avx512_bf16") return bfloat16;
  return build == "amx" && bfloat16 && may_use_tiles();
}

// Intel's vector products of bfloat16 run at half the rate of its float32 ones.
bool gains_from(std::string_view build) { return build != "avx512_bf16" || __builtin_cpu_is("amd"); }

bool is_amd() {
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
}

#else

bool can_run([[maybe_unused]] std::string_view build) {
#if defined(__aarch64__) && defined(__linux__)
  return build == "dotprod" && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  return build == "dotprod";
#else
  return false;
#endif
}

bool gains_from(std::string_view) { return true; }
bool is_amd() { return false; }

#endif

}  // namespace

const bool pallasite::kIsAmd = is_amd();
const bool pallasite::kIsZen5 = is_amd() && can_run("avx_vnni");  // it is the first of AMD's with those instructions

#pragma GCC visibility push(default)
extern "C" int pallasite_can_run(const char* build) { return can_run(build); }
extern "C" int pallasite_gains_from(const char* build) { return can_run(build) && gains_from(build); }
#pragma GCC visibility pop
