// Compiled once for each instruction set.
#include "csrc/activation_kernels.h"

#include "csrc/isa/rows.h"

namespace windlass::WINDLASS_ISA {
namespace {

// Writes the first `count` lanes, or all.
INLINE void store_some(float* out, Floats values, int count) {
  if (count >= kLanes) return store(out, values);
  for (int lane = 0; lane < count; ++lane) out[lane] = values[lane];
}

// The comparisons let a NaN through.
void activate(const Activation& how, const float* gate, const float* up, int size, float* out) {
  const Floats limit = splat(how.limit), shift = splat(how.shift);
  const Floats gain = splat(how.gain * -kLog2E), cubic = splat(how.cubic * -kLog2E);
  for (int i = 0; i < size; i += kLanes) {
    Floats g = load<Floats>(gate + i), u = load<Floats>(up + i);
    g = g > limit ? limit : g;
    u = u > limit ? limit : u;
    u = u < -limit ? -limit : u;
    store_some(out + i, g / (1.0f + exp2(g * fma(cubic * g, g, gain))) * (u + shift), size - i);
  }
}

void soft_cap(float cap, int size, float* x) {
  const auto capped = [&](Floats values) INLINED {
    const Floats power = exp2(values * (2 * kLog2E / cap));
    return (power - 1.0f) / (power + 1.0f) * cap;
  };
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) store(x + i, capped(load<Floats>(x + i)));
  Floats rest{};
  __builtin_memcpy(&rest, x + i, (size - i) * sizeof(float));
  store_some(x + i, capped(rest), size - i);
}

}  // namespace

extern const ActivationKernels kActivationKernels{activate, soft_cap};

}  // namespace windlass::WINDLASS_ISA
