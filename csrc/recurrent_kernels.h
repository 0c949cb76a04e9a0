// The kernels of gated and recurrent layers, which each instruction set compiles by themselves.
#pragma once

#include <cstddef>

namespace windlass {

// A head's state lies in strips of this many value columns, each with a row for every key column.
constexpr int kStripColumns = 32;

// Some tokens of one sequence, for one strip. Each token's data is `stride` floats after the
// last's.
struct Scan {
  const float *queries, *keys;
  const float *retained, *written;  // the decay, and the share of the error that is corrected
  float* values;                    // replaced by what the queries read
  size_t stride;
  int tokens, size;
  const float* before;
  float* after;    // may be `before`
  bool by_column;  // whether `retained` has a value for each key column
};

// Sizes are multiples of 16.
struct RecurrentKernels {
  // out = silu(the sum over taps of inputs[tap] * weights[tap * stride]), at length 1 if `unit`
  void (*convolve)(const float* const* inputs, const float* weights, int taps, size_t stride,
                   int size, bool unit, float* out);
  void (*scan)(const Scan&);
  // out = exp(least * sigmoid(-rate * (times + bias)))
  void (*fade)(const float* times, const float* bias, float rate, float least, int size,
               float* out);
  // x *= sigmoid(gates), where `gates` is one value if `shared`
  void (*sigmoid_gate)(const float* gates, bool shared, int size, float* x);
};

}  // namespace windlass
