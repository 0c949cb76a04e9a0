// Compiled once for each instruction set.
#include "csrc/recurrent_kernels.h"

#include "csrc/isa/rows.h"

namespace windlass::WINDLASS_ISA {
namespace {

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp2(x * -kLog2E)); }

void convolve(const float* const* inputs, const float* weights, int taps, size_t stride, int size,
              bool unit, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load<Floats>(inputs[tap] + i), load<Floats>(weights + tap * stride + i), sum);
    }
    sum *= sigmoid(sum);
    squares = fma(sum, sum, squares);
    store(out + i, sum);
  }
  if (!unit) return;
  const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) + 1e-6f);
  for (int i = 0; i < size; i += kLanes) store(out + i, load<Floats>(out + i) * scale);
}

// The strip stays in the level-1 cache. One sweep over it updates it, answers this token's query
// and looks up the next token's key, which is about as few operations as a chunked form needs.
template <bool kByColumn>
void scan_strip(const Scan& run) {
  constexpr int kVectors = kStripColumns / kLanes;
  const int size = run.size;
  const float* state = run.before;
  float* const after = run.after;
  Floats recalled[kVectors]{};
  // A decay that differs by column cannot wait until after the look-up, so the key takes it.
  const auto seeking = [keys = run.keys, retained = run.retained](size_t at) INLINED {
    return splat(kByColumn ? keys[at] * retained[at] : keys[at]);
  };
  for (int row = 0; row < size; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats held = load<Floats>(state + row * kStripColumns + v * kLanes);
      recalled[v] = fma(seeking(row), held, recalled[v]);
    }
  }
  for (int token = 0; token < run.tokens; ++token, state = after) {
    const size_t at = token * run.stride, next = token + 1 < run.tokens ? at + run.stride : at;
    const float *query = run.queries + at, *key = run.keys + at, *decay = run.retained + at;
    const size_t ahead = token + 2 < run.tokens ? next + run.stride : next;
    for (int i = 0; i < size; i += 16) {
      __builtin_prefetch(run.queries + ahead + i);
      __builtin_prefetch(run.keys + ahead + i);
      if (kByColumn) __builtin_prefetch(run.retained + ahead + i);
    }
    __builtin_prefetch(run.retained + ahead);
    __builtin_prefetch(run.written + ahead);
    const Floats retained = splat(kByColumn ? 1.0f : *decay);
    Floats change[kVectors], read[kVectors]{};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      __builtin_prefetch(run.values + ahead + v * kLanes);
      const Floats value = load<Floats>(run.values + at + v * kLanes);
      change[v] = (value - retained * recalled[v]) * run.written[at];
      recalled[v] = Floats{};
    }
    for (int row = 0; row < size; ++row) {
      const Floats k = splat(key[row]), q = splat(query[row]), next_k = seeking(next + row);
      const Floats kept = kByColumn ? splat(decay[row]) : retained;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int place = row * kStripColumns + v * kLanes;
        const Floats held = fma(k, change[v], kept * load<Floats>(state + place));
        store(after + place, held);
        read[v] = fma(q, held, read[v]);
        recalled[v] = fma(next_k, held, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) store(run.values + at + v * kLanes, read[v]);
  }
}

void scan(const Scan& run) { run.by_column ? scan_strip<true>(run) : scan_strip<false>(run); }

void fade(const float* times, const float* bias, float rate, float least, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats time = load<Floats>(times + i) + load<Floats>(bias + i);
    store(out + i, exp2(sigmoid(time * -rate) * (least * kLog2E)));
  }
}

void sigmoid_gate(const float* gates, bool shared, int size, float* x) {
  for (int i = 0; i < size; i += kLanes) {
    store(x + i, load<Floats>(x + i) * sigmoid(shared ? splat(*gates) : load<Floats>(gates + i)));
  }
}

}  // namespace

extern const RecurrentKernels kRecurrentKernels{convolve, scan, fade, sigmoid_gate};

}  // namespace windlass::WINDLASS_ISA
