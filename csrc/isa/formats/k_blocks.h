// Formats with evenly spaced levels, in blocks of 256 whose groups have small scales of their own.
#pragma once

#include "csrc/isa/formats/decoding.h"

namespace windlass::WINDLASS_ISA {

// out[i] is, in each quad, {x[i], x[i], y[i], y[i]}.
INLINE void double_lanes(Words x, Words y, Words* out) {
  out[0] = pick_lanes<0, 0, 0, 0>(x, y);
  out[1] = pick_lanes<1, 1, 1, 1>(x, y);
  out[2] = pick_lanes<2, 2, 2, 2>(x, y);
  out[3] = pick_lanes<3, 3, 3, 3>(x, y);
}

// From 32 bytes, each with one bit for each group.
INLINE void add_fifth_bits(Blocks blocks, int at, Words* levels) {
  UNROLL for (int half = 0; half < 2; ++half) {
    // Moved to the top of its byte, an inverted bit picks zero.
    const Words inverted = ~blocks.quads(at + 16 * half, 0), set = Words{} + 0x10101010;
    Words bits[4];
    double_lanes(inverted, inverted, bits);
    UNROLL for (int i = 0; i < 4; ++i) {
      levels[4 * half + i] |= pick_bytes(set, bits[i] << (7 - by_group(1)));
    }
  }
}

// From 32 bytes for each four groups.
INLINE void decode_two_bits(Blocks blocks, int at, Words* levels) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const Words packed = blocks.quads(at + 16 * half, 32);
    double_lanes(packed, packed, levels + 4 * half);
  }
  UNROLL for (int i = 0; i < kGroupWords; ++i) levels[i] = levels[i] >> by_group(2, 4) & 0x03030303;
}

struct Q2_K : Quantised<256, 84, 3, 2> {
  INLINE static void decode(Blocks blocks, Result& out) {
    decode_two_bits(blocks, 16, out.levels);
    const Words scales = blocks.each_group<2>(0);
    UNROLL for (int part = 0; part < 2; ++part) {
      out.scale[part] = blocks.half_of_256(80) * to_floats(scales >> 8 * part & 15);
      out.offset[part] = -(blocks.half_of_256(82) * to_floats(scales >> (8 * part + 4) & 15));
    }
  }
};

struct Q3_K : Quantised<256, 110, 7, 2> {
  INLINE static void decode(Blocks blocks, Result& out) {
    UNROLL for (int half = 0; half < 2; ++half) {
      // Two groups' levels are put together in one byte before the lanes part, in fewer shuffles.
      const Words low = blocks.quads(32 + 16 * half, 32);
      const Words top = blocks.quads(16 * half, 0) >> (by_group(1) & 4) & kNibbles;
      const auto pair = [&](int i) INLINED {
        const Words lows = nibble_table([](int bits) { return (bits & 3) | (bits & 12) << 2; });
        const Words tops = nibble_table(
            [&](int bits) INLINED { return (bits >> 2 * i & 1) << 2 | (bits >> 2 * i & 2) << 5; });
        return pick_bytes(lows, low >> 4 * i & kNibbles) | pick_bytes(tops, top);
      };
      double_lanes(pair(0), pair(1), out.levels + 4 * half);
    }
    UNROLL for (Words& levels : out.levels) levels = levels >> by_group(4, 2) & kNibbles;
    // Sixteen 6-bit scales: their low four bits in eight bytes, then their top two in four.
    const Words low =
        blocks.bytes(96, [](int group) { return group % 4 * 2; }, 2) >> (by_group(1) & 4);
    const Words top =
        blocks.bytes(104, [](int group) { return group % 2 * 2; }, 2) >> (by_group(1) & 6);
    const Words scales = (low & 0x0F0F) | (top & 0x0303) << 4;
    UNROLL for (int part = 0; part < 2; ++part) {
      out.scale[part] = blocks.half_of_256(108) * to_floats(Ints(scales >> 8 * part & 63) - 32);
    }
    finish_centred<4>(out);
  }
};

// What Q4_K and Q5_K share: two halves, 6-bit scales and minimums, and from `nibbles_at`, 32 bytes
// for each two groups. Unless kShift, high nibbles stay high and their scale makes up for it.
template <bool kShift>
INLINE void decode_k_nibbles(Blocks blocks, int nibbles_at, Decoded<1>& out) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int at = nibbles_at + 16 * half;
    double_lanes(blocks.quads(at, 64), blocks.quads(at + 32, 64), out.levels + 4 * half);
  }
  const Words nibble_shift = by_group(4, 2);
  UNROLL for (Words& levels : out.levels) {
    levels =
        kShift ? levels >> nibble_shift & kNibbles : levels & (Words{} + kNibbles) << nibble_shift;
  }

  // Bytes j, j + 4 and j + 8 of the twelve hold all the bits of groups j and j + 4.
  const Words bits = pick_bytes(
      blocks.quads(0, 0), lane_words([](int lane) { return 0x800C0804 + lane % 4 * 0x010101; }));
  const auto field = [&](int early, int late) INLINED {
    return bits >> lane_words([&](int lane) { return lane % 8 < 4 ? early : late; });
  };
  out.scale[0] = blocks.half_of_256(0) * to_floats((field(0, 16) & 15) | (field(0, 2) & 48));
  if (!kShift)
    out.scale[0] *= each_lane<Floats>([](int lane) { return lane % 2 ? 0.0625f : 1.0f; });
  out.offset[0] = -(blocks.half_of_256(2) * to_floats((field(8, 20) & 15) | (field(8, 10) & 48)));
}

template <bool kShift>
struct Q4_KAs : Quantised<256, 144, 15> {
  INLINE static void decode(Blocks blocks, Result& out) {
    decode_k_nibbles<kShift>(blocks, 16, out);
  }
};
using Q4_K = Q4_KAs<!kDotTakesAnyByte>;

struct Q5_K : Quantised<256, 176, 31> {
  INLINE static void decode(Blocks blocks, Result& out) {
    decode_k_nibbles<true>(blocks, 48, out);
    add_fifth_bits(blocks, 16, out.levels);
  }
};

struct Q6_K : Quantised<256, 210, 63, 2> {
  INLINE static void decode(Blocks blocks, Result& out) {
    constexpr uint32_t kTopBits = 0x30303030;
    const Words scales = blocks.quads(192, 0);
    const Floats unit = blocks.half_of_256(208);
    UNROLL for (int part = 0; part < 2; ++part) {
      const Words even = blocks.quads(16 * part, 64), odd = blocks.quads(32 + 16 * part, 64);
      const Words top = blocks.quads(128 + 16 * part, 32);
      Words* levels = out.levels + 4 * part;
      levels[0] = (even & kNibbles) | (top << 4 & kTopBits);
      levels[1] = (odd & kNibbles) | (top << 2 & kTopBits);
      levels[2] = (even >> 4 & kNibbles) | (top & kTopBits);
      levels[3] = (odd >> 4 & kNibbles) | (top >> 2 & kTopBits);
      transpose_quads(levels);
      const Words to_top_byte =
          lane_words([&](int lane) { return (lane % 8 * 2 + part) << 24 | 0x808080; });
      out.scale[part] = unit * to_floats(Ints(pick_bytes(scales, to_top_byte)) >> 24);
    }
    finish_centred<32>(out);
  }
};

}  // namespace windlass::WINDLASS_ISA
