#include "cpu.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace infer {

#if defined(__x86_64__)

extern const Isa avx2, avx512;

std::vector<const Isa*> supported_isas() {
  std::vector<const Isa*> isas;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq")) {
    isas.push_back(&avx512);
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(&avx2);
  return isas;
}

bool has_bf16_dot(const Isa& isa) { return &isa == &avx512 && __builtin_cpu_supports("avx512bf16"); }

bool has_quad_dot(const Isa& isa) { return &isa == &avx512 && __builtin_cpu_supports("avx512vnni"); }

static void reset_control_register() { _mm_setcsr(0x1f80); }

#else

extern const Isa neon;

std::vector<const Isa*> supported_isas() { return {&neon}; }

bool has_bf16_dot(const Isa&) { return false; }

bool has_quad_dot(const Isa&) {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

static void reset_control_register() { asm volatile("msr fpcr, xzr"); }

#endif

StandardFloats::StandardFloats() {
  std::fegetenv(&saved);
  reset_control_register();
}

StandardFloats::~StandardFloats() { std::fesetenv(&saved); }

}  // namespace infer
