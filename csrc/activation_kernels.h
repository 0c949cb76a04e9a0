// Elementwise functions, which each instruction set compiles by themselves.
#pragma once

#include <limits>

namespace windlass {

// Activation of engine/kernels/ops.py. The default is SwiGLU.
struct Activation {
  float gain = 1, cubic = 0, limit = std::numeric_limits<float>::infinity(), shift = 0;
};

struct ActivationKernels {
  // Any size, but it reads whole vectors.
  void (*activate)(const Activation&, const float* gate, const float* up, int size, float* out);
  // x = cap * tanh(x / cap), for any size
  void (*soft_cap)(float cap, int size, float* x);
};

}  // namespace windlass
