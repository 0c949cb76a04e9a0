// The primitives of simd.h, lane by lane: the reference, and the fallback for CPUs without AVX2.
// Included by simd.h inside its namespace.
#pragma once

template <class Vector>
INLINE void settle(Vector&) {}

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

inline Ints nearest(Floats x) {
  return each_lane<Ints>([&](int lane) { return _mm_cvtss_si32(_mm_set_ss(x[lane])); });
}

INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }

inline Floats to_floats(Halves x) {
  const Words bits = widen(x), magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + (112 << 23), not_finite = magnitude << 13 | 255 << 23;
  const Words subnormal = Words(to_floats(magnitude) * 0x1p-24f);
  const Words unsigned_result = magnitude < 0x400    ? subnormal
                                : magnitude < 0x7C00 ? normal
                                                     : not_finite;
  return Floats(unsigned_result | (bits & 0x8000) << 16);
}

// For values within float16's range.
inline Halves to_halves(Floats x) {
  const Words magnitude = Words(x) & 0x7FFFFFFF;
  const Words normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(nearest(Floats(magnitude) * 0x1p24f));
  const Words finite = magnitude < 113 << 23 ? subnormal : normal;
  const Words unsigned_result = magnitude > 255 << 23 ? Words{} + 0x7E00 : finite;
  return __builtin_convertvector(unsigned_result | (Words(x) >> 16 & 0x8000), Halves);
}

template <int a, int b, int c, int d>
INLINE Words pick_lanes(Words x, Words y) {
  return Words{x[a], x[b], y[c], y[d], x[4 + a], x[4 + b], y[4 + c], y[4 + d]};
}

inline Words pick_bytes(Words x, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  Bytes picked{};
  for (int i = 0; i < 4 * kLanes; ++i) {
    const uint8_t index = Bytes(indices)[i];
    if (index < 0x80) picked[i] = Bytes(x)[i / 16 * 16 + index % 16];
  }
  return Words(picked);
}

template <class Address>
INLINE Words load_quads(Address of_quad) {
  uint8_t bytes[sizeof(Words)];
  for (int quad = 0; quad < kQuads; ++quad) __builtin_memcpy(bytes + 16 * quad, of_quad(quad), 16);
  return load<Words>(bytes);
}

// Not for speed: this way the decoders' gathering form is tested on any processor.
#define GATHERS
inline Words gather(const int32_t* table, Words indices) {
  return lane_words([&](int lane) { return table[indices[lane]]; });
}

INLINE Floats swap_quads(Floats x, int) {
  return each_lane<Floats>([&](int lane) { return x[lane ^ 4]; });
}

template <class Pair>
INLINE Floats spread_half_pairs(Pair of_octet) {
  return to_floats(each_lane<Halves>([&](int lane) { return Half(of_octet(0) >> lane % 2 * 16); }));
}

inline Halves load_signed_bytes(const void* from) {
  return each_lane<Halves>([&](int lane) { return Half(static_cast<const int8_t*>(from)[lane]); });
}

inline Words join_tops(Words early, Words late) {
  const Halves tops[] = {__builtin_convertvector(early >> 16, Halves),
                         __builtin_convertvector(late >> 16, Halves)};
  return load<Words>(tops);
}

inline Words pick_words(Words x, Words indices) {
  return lane_words([&](int lane) { return x[indices[lane] % kLanes]; });
}
