// The micro-kernel that products and attention share where they may round to bfloat16. It runs on
// AMX's tiles, or on vectors that multiply bfloat16.
#pragma once

#include "csrc/isa/simd.h"

namespace windlass::WINDLASS_ISA {

// A lane of a factor is two bfloat16 or four int8.
using Square = Words[kLanes];
enum Factors { kBfloat16, kInt8 };

// The top half of the result is the nearest bfloat16.
INLINE Words rounded_top(Floats x) { return Words(x) + 0x8000; }

// Twice kLanes floats as bfloat16, in order.
INLINE Words narrow(Floats early, Floats late) {
  return join_tops(rounded_top(early), rounded_top(late));
}

}  // namespace windlass::WINDLASS_ISA

// Either defines SquareSums.
#if defined(__AVX512BF16__)
#include "csrc/isa/vector_squares.h"
#else
#include "csrc/isa/amx.h"
#endif
