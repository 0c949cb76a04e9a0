// A float format decodes one vector of a row's weights, short of the scale of their block.
#pragma once

#include "csrc/isa/simd.h"

namespace windlass::WINDLASS_ISA {

template <int kWeights, int kBytes>
struct Unquantised {
  static constexpr int kBlockWeights = kWeights, kBlockBytes = kBytes, kCodebookEntries = 0;
  static constexpr bool kQuantised = false;
  INLINE static float scale(const uint8_t*, size_t) { return 1; }
};

struct F32 : Unquantised<1, 4> {
  INLINE static Floats decode(const uint8_t* row, size_t column) {
    return load<Floats>(row + 4 * column);
  }
};

struct F16 : Unquantised<1, 2> {
  INLINE static Floats decode(const uint8_t* row, size_t column) {
    return to_floats(load<Halves>(row + 2 * column));
  }
};

struct BF16 : Unquantised<1, 2> {
  INLINE static Floats decode(const uint8_t* row, size_t column) {
    return Floats(widen(load<Halves>(row + 2 * column)) << 16);
  }
};

// The bits of an e4m3 value, put in a half's places, make 1/256 of it: of a subnormal one too.
struct F8_128 : Unquantised<128, 132> {
  INLINE static Floats decode(const uint8_t* row, size_t column) {
    return to_floats(load_signed_bytes(row + column + 4 * (column / 128 + 1)) << 7 & 0xBF80);
  }
  INLINE static float scale(const uint8_t* row, size_t column) {
    return 256 * load<float>(row + column / 128 * kBlockBytes);
  }
};

template <class Format>
INLINE Floats float_weights(const uint8_t* row, size_t column) {
  return Format::decode(row, column) * Format::scale(row, column);
}

}  // namespace windlass::WINDLASS_ISA
