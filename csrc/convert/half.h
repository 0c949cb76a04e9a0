// Block scales as float16, on any CPU. Static, as sources for several instruction sets include it.
#pragma once

#include <cstdint>

namespace windlass::convert {

// Rounds to the nearest even. Returns what it stored, or infinity for all that float16 cannot hold.
static inline float store_half(float value, uint8_t* at) {
  const float size = __builtin_fabsf(value);
  float rounded = __builtin_inff();
  uint16_t half = 0x7C00;
  if (size < 0x1p-14f) {
    rounded = (size + 0.5f) - 0.5f;  // From 0.5 on, floats lie as far apart as subnormal halves.
    half = uint16_t(rounded * 0x1p24f);
  } else if (size < 65520.0f) {
    uint32_t bits = __builtin_bit_cast(uint32_t, size);
    bits = (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
    rounded = __builtin_bit_cast(float, bits << 13);
    half = uint16_t(bits - (112 << 10));
  }
  half |= __builtin_bit_cast(uint32_t, value) >> 16 & 0x8000;
  __builtin_memcpy(at, &half, 2);
  return __builtin_copysignf(rounded, value);
}

static inline bool store_scale(float value, uint8_t* at) {
  return __builtin_isfinite(store_half(value, at));
}

}  // namespace windlass::convert
