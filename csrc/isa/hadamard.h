// The orthonormal Walsh-Hadamard transform, which is its own inverse.
#pragma once

#include "csrc/isa/simd.h"

namespace windlass::WINDLASS_ISA {

// In place, on blocks of the largest power of two that divides `size`, a multiple of 16.
inline void hadamard(float* x, int size) {
  const int block = size & -size;
  const float scale = 1.0f / __builtin_sqrtf(block);
  const auto signs = [](int distance) INLINED {
    return each_lane<Floats>([&](int lane) INLINED { return lane & distance ? -1.0f : 1.0f; });
  };
  for (int i = 0; i < size; i += kLanes) {
    Floats v = load<Floats>(x + i) * scale;
    v = fma(v, signs(1), Floats(pick_lanes<1, 0, 3, 2>(Words(v), Words(v))));
    v = fma(v, signs(2), Floats(pick_lanes<2, 3, 0, 1>(Words(v), Words(v))));
    v = fma(v, signs(4), swap_quads(v, 1));
    if constexpr (kQuads == 4) v = fma(v, signs(8), swap_quads(v, 2));
    store(x + i, v);
  }
  for (int distance = kLanes; distance < block; distance *= 2) {
    for (int pair = 0; pair < size / 2; pair += kLanes) {
      float* early = x + pair + (pair & -distance);
      const Floats a = load<Floats>(early), b = load<Floats>(early + distance);
      store(early, a + b);
      store(early + distance, a - b);
    }
  }
}

}  // namespace windlass::WINDLASS_ISA
