// Asks the processor itself: the systems' own lists lag behind it.
#include <cpuid.h>

#include "platform/platform.h"

namespace platform {
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// All zero for a leaf that the processor lacks.
Leaf cpuid(unsigned leaf, unsigned subleaf) {
  Leaf result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

template <typename... Bits>
bool has(unsigned word, Bits... bits) {
  return ((word >> bits & 1) && ...);
}

// XCR0: the registers that the operating system saves on a context switch.
unsigned saved_state() {
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

CpuFeatures detect() {
  const Leaf basic = cpuid(1, 0);
  if (!has(basic.ecx, /*OSXSAVE*/ 27)) return {};
  const unsigned state = saved_state();
  const Leaf extended = cpuid(7, 0);
  const Leaf more = extended.eax >= 1 ? cpuid(7, 1) : Leaf{};

  CpuFeatures features{};
  features.avx2 = has(state, /*XMM*/ 1, /*YMM*/ 2) && has(extended.ebx, /*AVX2*/ 5) &&
                  has(basic.ecx, /*FMA*/ 12, /*AVX*/ 28, /*F16C*/ 29);
  features.avx_vnni = features.avx2 && has(more.eax, /*AVX-VNNI*/ 4);
  features.avx512_vnni = features.avx2 && has(state, /*masks*/ 5, /*ZMM*/ 6, 7) &&
                         has(extended.ebx, /*F*/ 16, /*DQ*/ 17, /*BW*/ 30, /*VL*/ 31) &&
                         has(extended.ecx, /*VNNI*/ 11);
  features.avx512_bf16 = features.avx512_vnni && has(more.eax, /*BF16*/ 5) &&
                         has(extended.ecx, /*VBMI*/ 1, /*BITALG*/ 12);
  features.amx = features.avx512_vnni && has(state, /*tiles*/ 17, 18) &&
                 has(extended.edx, /*BF16*/ 22, /*TILE*/ 24, /*INT8*/ 25);
  return features;
}

}  // namespace

CpuFeatures cpu_features() {
  static const CpuFeatures features = detect();
  return features;
}

}  // namespace platform
