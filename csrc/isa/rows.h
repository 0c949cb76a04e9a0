// Arithmetic along one row of floats. Sizes are multiples of the lane count unless said otherwise.
#pragma once

#include "csrc/isa/simd.h"

namespace windlass::WINDLASS_ISA {

constexpr float kLog2E = 1.44269504f;

// Exactly zero below 2^-100, which keeps slow subnormal numbers out of later products.
INLINE Floats exp2(Floats x) {
  const Floats clamped = x > 126.0f ? splat(126.0f) : x;
  const Ints whole = nearest(clamped);
  const Floats fraction = clamped - to_floats(whole);
  // Taylor's series of 2^f, good to 2e-7 for |f| <= 1/2.
  constexpr float kTerms[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                              2.40226507e-1f, 6.93147181e-1f, 1.0f};
  Floats power = splat(1.54035304e-4f);
  UNROLL for (float term : kTerms) power = fma(power, fraction, splat(term));
  return x < -100.0f ? Floats{} : power * Floats((Words(whole) + 127) << 23);
}

inline void rms_norm(const float* x, const float* weight, float eps, int size, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / size + eps);
  for (int i = 0; i < size; i += kLanes) {
    store(out + i, load<Floats>(x + i) * scale * load<Floats>(weight + i));
  }
}

// Any size, but it reads whole vectors.
inline void swiglu(const float* gate, const float* up, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats g = load<Floats>(gate + i);
    const Floats result = g / (1.0f + exp2(g * -kLog2E)) * load<Floats>(up + i);
    if (i + kLanes <= size) {
      store(out + i, result);
    } else {
      for (int lane = 0; lane < size - i; ++lane) out[i + lane] = result[lane];
    }
  }
}

// Any size.
inline void scale_into(const float* __restrict x, float scale, bool accumulate, int size,
                       float* __restrict out) {
  if (accumulate) {
    for (int i = 0; i < size; ++i) out[i] += scale * x[i];
  } else {
    for (int i = 0; i < size; ++i) out[i] = scale * x[i];
  }
}

// Any number of pairs.
inline void rotate(float* __restrict head, const float* __restrict rotation, int pairs,
                   bool interleaved) {
  const auto turn = [&](int pair, float& a, float& b) INLINED {
    const float cos = rotation[pair], sin = rotation[pairs + pair], x = a, y = b;
    a = x * cos - y * sin;
    b = x * sin + y * cos;
  };
  if (interleaved) {
    for (int i = 0; i < pairs; ++i) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, head[i], head[pairs + i]);
  }
}

}  // namespace windlass::WINDLASS_ISA
