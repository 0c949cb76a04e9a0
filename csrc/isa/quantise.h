// Activations as int8, laid out as the decoders lay out weights: one group to a lane.
#pragma once

#include "csrc/isa/formats/decoding.h"

namespace windlass::WINDLASS_ISA {

// Lanes past the end of a row are zero throughout, which cancels the weights there.
struct QuantisedChunk {
  Words levels[kGroupWords];
  Floats scale;
  Floats sums[3];  // of the rounded values: a group's first half, its second half, and all of it
  Ints centring;   // -128 times the sum of its levels

  template <int kParts>
  INLINE const Floats& sum(int part) const {
    return sums[kParts == 1 ? 2 : part];
  }
};

INLINE int chunks_of(int columns) { return (columns + kChunk - 1) / kChunk; }

inline size_t quantised_bytes(int columns) { return chunks_of(columns) * sizeof(QuantisedChunk); }

// On the bits of floats, so that a NaN wins and reaches the result.
INLINE Ints max_magnitude(Ints largest, Words x) {
  const Ints magnitude = Ints(x & 0x7FFFFFFF);
  return magnitude > largest ? magnitude : largest;
}

// Rounds whole vectors to one scale, which it returns. Calls put(index, levels) for each.
template <class Put>
INLINE float quantise_run(const float* x, int count, Put put) {
  Ints largest_bits{};
  for (int i = 0; i < count; i += kLanes) {
    largest_bits = max_magnitude(largest_bits, load<Words>(x + i));
  }
  const float largest = reduce(Floats(largest_bits), [](Floats a, Floats b) INLINED {
    return Floats(max_magnitude(Ints(a), Words(b)));
  });
  const float inverse = largest > 1e-30f ? 127 / largest : 0;
  for (int i = 0; i < count; i += kLanes) put(i, nearest(load<Floats>(x + i) * inverse));
  return largest / 127;
}

inline void quantise_chunk(const float* x, QuantisedChunk& out) {
  Words values[kGroup];
  Ints largest_bits{};
  for (int i = 0; i < kGroup; i += 4) {
    load_columns([&](int lane) INLINED { return x + lane * kGroup + i; }, values + i);
    UNROLL for (int j = i; j < i + 4; ++j) largest_bits = max_magnitude(largest_bits, values[j]);
  }
  const Floats largest = Floats(largest_bits);
  const Floats inverse = largest > 1e-30f ? 127.0f / largest : Floats{};
  out.scale = largest / 127.0f;
  out.centring = Ints{};
  for (int half = 0; half < 2; ++half) {
    Ints sum{};
    for (int word = 4 * half; word < 4 * half + 4; ++word) {
      Words packed{};
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const Ints level = nearest(Floats(values[4 * word + byte]) * inverse);
        sum += level;
        packed |= (Words(level) & 255) << 8 * byte;
      }
      out.levels[word] = packed;
    }
    out.sums[half] = to_floats(sum) * out.scale;
    out.centring -= sum * 128;
  }
  out.sums[2] = out.sums[0] + out.sums[1];
}

inline void quantise(const float* x, int columns, void* out) {
  auto* chunk = static_cast<QuantisedChunk*>(out);
  for (; columns >= kChunk; columns -= kChunk, x += kChunk) quantise_chunk(x, *chunk++);
  if (columns == 0) return;
  float padded[kChunk] = {};
  __builtin_memcpy(padded, x, columns * sizeof(float));
  quantise_chunk(padded, *chunk);
}

}  // namespace windlass::WINDLASS_ISA
