// Products with EXL3 weights, which each instruction set compiles by themselves.
// `TrellisFormat` in engine/formats.py describes their layout.
#pragma once

#include "csrc/kernel_set.h"

namespace windlass {

// The side of a Hadamard transform: the rows of a band, and the columns of a block.
constexpr int kTrellisBlock = 128;

// Eight widths of three codebooks. They take floats, and have only `multiply`.
struct TrellisKernels {
  FormatKernels formats[24];
};

}  // namespace windlass
