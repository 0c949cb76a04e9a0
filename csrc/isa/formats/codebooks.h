// Formats that look their weights up in a codebook: the values of sixteen codes, then perhaps a
// grid of codes.
#pragma once

#include "csrc/isa/formats/grids.h"

namespace windlass::WINDLASS_ISA {

template <int kWeights, int kBytes, int kLargest, int kParts, int kGridEntries>
struct Coded : Quantised<kWeights, kBytes, kLargest, kParts> {
  static constexpr int kCodebookEntries = kValueWords + kGridEntries * 3 / 2;
};

// Each code's value plus kZero, in every quad.
template <int kZero>
INLINE Words load_values(Blocks blocks) {
  const Words values = load_quads([&](int) INLINED { return blocks.codebook; });
  return kZero > 0 ? (values ^ 0x80808080) - (128 - kZero) * 0x01010101u : values;
}

template <int kZero>
INLINE void look_up_values(Blocks blocks, Words* codes) {
  const Words values = load_values<kZero>(blocks);
  UNROLL for (int i = 0; i < kGroupWords; ++i) codes[i] = pick_bytes(values, codes[i]);
}

// Most of these formats store a scale s for 2s + 1.
INLINE Floats odd(Words scale) { return to_floats(scale + scale + 1); }

struct IQ1_S : Coded<256, 50, 2, 1, 2048> {
  INLINE static void decode(Blocks blocks, Result& out) {
    // A group's 16 bits: the tops of its four indices, a 3-bit scale, and the sign of its shift.
    const Words bits = blocks.each_group<2>(34);
    look_up_ternary<SplitIndices<2, 4, 34, 3>, 0>(blocks, out.levels);
    out.scale[0] = blocks.half_of_256(0) * odd(bits >> 12 & 7);
    out.offset[0] = out.scale[0] * fma(to_floats(bits >> 15), splat(-0.25f), splat(-0.875f));
  }
};

// Each eight weights shift up or down by an eighth, so levels count in eighths.
struct IQ1_M : Coded<256, 56, 18, 2, 2048> {
  INLINE static void decode(Blocks blocks, Result& out) {
    const Words bits = blocks.each_group<2>(32);
    look_up_ternary<SplitIndices<0, 4, 32, 3, 4>, 3>(blocks, out.levels);
    UNROLL for (int i = 0; i < 4; ++i) {
      const Words shift = Words(Ints(~bits << (28 - 4 * i)) >> 31) & 0x02020202;
      UNROLL for (int j = 2 * i; j < 2 * i + 2; ++j) out.levels[j] |= shift;
    }
    // Four times: the 3-bit scales of two groups, and four bits of the block's half.
    const Floats unit = spread_half_pairs([&](int octet) INLINED {
      const uint64_t tops = load<uint64_t>(blocks[octet] + 48) >> 12 & 0x000F000F000F000F;
      return static_cast<uint32_t>(tops * 0x0001001001001000 >> 48) * 0x10001;
    });
    const Words scales =
        blocks.bytes(48, [](int group) { return group / 2 * 2; }, 2) >> by_group(6, 2);
    UNROLL for (int part = 0; part < 2; ++part) out.scale[part] =
        unit * 0.125f * odd(scales >> 3 * part & 7);
    finish_centred<9>(out);
  }
};

// A grid gives magnitudes of at most kZero, and bit kSignBit of a code negates them. With bit 2,
// which suits up to four magnitudes, nibbles need no masking.
template <int kBytes, int kZero, int kParts, int kGridEntries, int kSignBit = 3>
struct SignedGrid : Coded<256, kBytes, 2 * kZero, kParts, kGridEntries> {
  // signed_entry(i) is the codes of a group's i-th eight weights. `scales` has a nibble for each
  // part.
  template <class Entry>
  INLINE static void finish(Blocks blocks, Entry signed_entry, Words scales, float unit,
                            Decoded<kParts>& out) {
    Words values = load_values<kZero>(blocks);
    if constexpr (kSignBit == 2) values = pick_lanes<0, 2, 0, 2>(values, values);
    constexpr uint32_t kMask = kSignBit == 2 ? ~0u : kNibbles;
    UNROLL for (int i = 0; i < 4; ++i) {
      const Words entry = signed_entry(i);
      out.levels[2 * i] = pick_bytes(values, entry & kMask);
      out.levels[2 * i + 1] = pick_bytes(values, entry >> 4 & kMask);
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      out.scale[part] = blocks.half_of_256(0) * unit * odd(scales >> 4 * part & 15);
    }
    finish_centred<kZero>(out);
  }

  // Negates an entry's codes by the seven bits from `at`, and by an eighth that makes their number
  // even.
  INLINE static Words with_signs(Words entry, Words bits, int at) {
    constexpr int kIndexBits = kLanes == 16 ? 4 : 3;
    UNROLL for (int first = 0; first < 7; first += kIndexBits) {
      const Words table = lane_words([&](int lane) INLINED {
        uint32_t signs = 0;
        UNROLL for (int i = first; i < first + kIndexBits; ++i) {
          if (i < 7 && lane >> (i - first) & 1) signs ^= 1 << (i % 4 * 8 + i / 4 * 4) | 1 << 28;
        }
        return signs << kSignBit;
      });
      entry ^= pick_words(table, bits >> (at + first));
    }
    return entry;
  }
};

struct IQ2_XXS : SignedGrid<66, 43, 1, 256, 2> {
  INLINE static void decode(Blocks blocks, Result& out) {
    // Four indices, then four times seven signs and a scale.
    Words bytes, bits, entries[4];
    blocks.each_group(2, bytes, bits);
    look_up<SplitIndices<2, 8>>(blocks, entries);
    const auto entry = [&](int i) INLINED { return with_signs(entries[i], bits, 7 * i); };
    finish(blocks, entry, bits >> 28, 0.125f, out);
  }
};

struct IQ2_XS : SignedGrid<74, 43, 2, 512, 2> {
  INLINE static void decode(Blocks blocks, Result& out) {
    // Four times: a 9-bit index and seven signs.
    Words pairs[2], entries[4];
    blocks.each_group(2, pairs[0], pairs[1]);
    look_up<NineBitIndices<2>>(blocks, entries);
    const auto entry = [&](int i)
                           INLINED { return with_signs(entries[i], pairs[i / 2], i % 2 * 16 + 9); };
    finish(blocks, entry, blocks.each_group<1>(66), 0.125f, out);
  }
};

struct IQ2_S : SignedGrid<82, 43, 2, 1024, 2> {
  INLINE static void decode(Blocks blocks, Result& out) {
    const Words signs = blocks.each_group<4>(34);
    Words entries[4];
    look_up<SplitIndices<2, 4, 66, 2>>(blocks, entries);
    const auto entry = [&](int i) INLINED { return entries[i] | spread_bits<2>(signs, i); };
    finish(blocks, entry, blocks.each_group<1>(74), 0.125f, out);
  }
};

// The 3-bit grids have four weights in an entry.
template <class Where>
INLINE void look_up_pairs(Blocks blocks, Words* entries) {
  UNROLL for (int i = 0; i < 2; ++i) {
    Words halves[4];
    look_up<Where, 4>(blocks, halves, 4 * i);
    entries[2 * i] = halves[0] | halves[1] << 4;
    entries[2 * i + 1] = halves[2] | halves[3] << 4;
  }
}

struct IQ3_XXS : SignedGrid<98, 62, 1, 256> {
  INLINE static void decode(Blocks blocks, Result& out) {
    const Words bits = blocks.each_group<4>(66);
    Words entries[4];
    look_up_pairs<SplitIndices<2, 8>>(blocks, entries);
    const auto entry = [&](int i) INLINED { return with_signs(entries[i], bits, 7 * i); };
    finish(blocks, entry, bits >> 28, 0.25f, out);
  }
};

struct IQ3_S : SignedGrid<110, 15, 1, 512> {
  INLINE static void decode(Blocks blocks, Result& out) {
    const Words scales = blocks.bytes(106, [](int) { return 0; }, 4) >> by_group(4);
    const Words signs = blocks.each_group<4>(74);
    Words entries[4];
    look_up_pairs<SplitIndices<2, 8, 66, 1>>(blocks, entries);
    const auto entry = [&](int i) INLINED { return entries[i] | spread_bits<3>(signs, i); };
    finish(blocks, entry, scales, 1, out);
  }
};

struct IQ4_NL : Coded<32, 18, kSignedBytes, 1, 0> {
  INLINE static void decode(Blocks blocks, Result& out) {
    Words packed[4];
    blocks.columns(2, packed);
    split_nibbles(packed, out.levels);
    look_up_values<0>(blocks, out.levels);
    out.scale[0] = blocks.half_of_32(0);
    finish_signed(out);
  }
};

struct IQ4_XS : Coded<256, 136, kSignedBytes, 1, 0> {
  INLINE static void decode(Blocks blocks, Result& out) {
    Words packed[4];
    load_adjacent_columns([&](int quad) INLINED { return blocks[quad / 2] + 8 + quad % 2 * 64; },
                          packed);
    split_nibbles(packed, out.levels);
    look_up_values<0>(blocks, out.levels);
    const Words header = blocks.quads(0, 0);
    const Words top = pick_lanes<0, 0, 0, 0>(header, header) >> (by_group(2) + 12) & 48;
    const Words low = pick_lanes<1, 1, 1, 1>(header, header) >> by_group(4) & 15;
    out.scale[0] = blocks.half_of_256(0) * to_floats(Ints(top | low) - 32);
    finish_signed(out);
  }
};

// The codebook holds the 4-bit floats doubled, so these two halve their scales.
struct MXFP4 : Coded<32, 17, 24, 1, 0> {
  static constexpr int kZero = 12;

  INLINE static void decode(Blocks blocks, Result& out) {
    Words packed[4];
    blocks.columns(1, packed);
    split_nibbles(packed, out.levels);
    look_up_values<kZero>(blocks, out.levels);
    const Words exponent =
        widen(each_lane<Halves>([&](int lane) INLINED { return load<Half>(blocks[lane]); })) & 255;
    out.scale[0] = Floats((exponent > 0 ? exponent - 1 : exponent) << 23);
    finish_centred<kZero>(out);
  }
};

struct NVFP4 : Coded<64, 36, 24, 2, 0> {
  INLINE static void decode(Blocks blocks, Result& out) {
    Words packed[4];
    load_columns([&](int lane) INLINED { return blocks[lane / 2] + 4 + lane % 2 * 16; }, packed);
    const Words scales = widen(each_lane<Halves>(
        [&](int lane) INLINED { return load<Half>(blocks[lane / 2] + lane % 2 * 2); }));
    UNROLL for (int i = 0; i < 4; ++i) {
      out.levels[i / 2 * 4 + i % 2] = packed[i] & kNibbles;
      out.levels[i / 2 * 4 + i % 2 + 2] = packed[i] >> 4 & kNibbles;
    }
    look_up_values<12>(blocks, out.levels);
    UNROLL for (int part = 0; part < 2; ++part) {
      // Four bits of exponent and three of fraction. All ones stands for zero.
      const Words bits = scales >> 8 * part & 127;
      const Floats normal = bits == 127 ? Floats{} : Floats((bits << 20) + (119 << 23));
      out.scale[part] = bits < 8 ? to_floats(bits) * 0x1p-10f : normal;
    }
    finish_centred<12>(out);
  }
};

}  // namespace windlass::WINDLASS_ISA
