// Formats with evenly spaced levels, and one scale for each block.
#pragma once

#include "csrc/isa/formats/decoding.h"

namespace windlass::WINDLASS_ISA {

struct Q8_0 : Quantised<32, 34, kSignedBytes> {
  INLINE static void decode(Blocks blocks, Result& out) {
    blocks.columns(2, out.levels);
    blocks.columns(18, out.levels + 4);
    out.scale[0] = blocks.half_of_32(0);
    finish_signed(out);
  }
};

// A scale, then perhaps an offset, then perhaps 32 fifth bits, then 16 bytes of nibbles.
template <int kBits, bool kHasOffset>
struct Nibbles : Quantised<32, 2 + 2 * kHasOffset + 4 * kBits, (1 << kBits) - 1> {
  static constexpr int kZero = kHasOffset ? kNoZero : 1 << (kBits - 1);

  INLINE static void decode(Blocks blocks, Decoded<1>& out) {
    constexpr int kHeader = 2 + 2 * kHasOffset;
    Words packed[4];
    blocks.columns(kHeader + 4 * (kBits - 4), packed);
    split_nibbles(packed, out.levels);
    if constexpr (kBits == 5) {
      Words fifths[4];
      blocks.columns(kHeader, fifths);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Words bits = spread_bits<3>(fifths[0], i);
        out.levels[2 * i] |= bits << 1 & 0x10101010;
        out.levels[2 * i + 1] |= bits >> 3 & 0x10101010;
      }
    }
    out.scale[0] = blocks.half_of_32(0);
    finish_centred<kZero>(out);
    if constexpr (kHasOffset) out.offset[0] = blocks.half_of_32(2);
  }
};

// One scale for a quad's four groups, which are each as in Q4_0.
struct Q4_128 : Quantised<128, 66, 15> {
  static constexpr int kZero = 8;

  INLINE static void decode(Blocks blocks, Result& out) {
    Words packed[4];
    load_adjacent_columns([&](int quad) INLINED { return blocks[quad] + 2; }, packed);
    split_nibbles(packed, out.levels);
    const Floats pairs = spread_half_pairs([&](int octet) INLINED {
      return load<Half>(blocks[2 * octet]) | uint32_t{load<Half>(blocks[2 * octet + 1])} << 16;
    });
    const Words own = lane_words([](int lane) { return 0x03020100 + lane / 4 % 2 * 0x04040404; });
    out.scale[0] = Floats(pick_bytes(Words(pairs), own));
    finish_centred<kZero>(out);
  }
};

using Q4_0 = Nibbles<4, false>;
using Q4_1 = Nibbles<4, true>;
using Q5_0 = Nibbles<5, false>;
using Q5_1 = Nibbles<5, true>;

}  // namespace windlass::WINDLASS_ISA
