// What a weight format's decoder reads and returns. The matrix products are generic over it.
//
// A quantised format decodes a chunk: as many groups of 32 weights as a vector has lanes, one group
// to a lane. So scales are plain vectors, and a dot product needs no sums across lanes. A quad
// covers 128 weights, and eight lanes cover a block of 256.
#pragma once

#include "csrc/isa/simd.h"

namespace windlass::WINDLASS_ISA {

constexpr int kChunk = kGroup * kLanes;
constexpr int kGroupWords = kGroup / 4;

// weight = scale * level + offset. A group is one or two parts, each with its scale and offset.
template <int kParts>
struct Decoded {
  Words levels[kGroupWords];  // levels[i] has each group's weights 4i to 4i + 3, a byte each
  Floats scale[kParts];
  Floats offset[kParts];
};

// A chunk's blocks. Where a row ends inside the chunk, its last block stands in for the rest.
struct Blocks {
  const uint8_t* first;
  int block_bytes;
  int last;
  const int32_t* codebook;
  // Blocks from `split` on lie `gap` bytes further.
  int split = kChunk;
  ptrdiff_t gap = 0;

  INLINE const uint8_t* operator[](int index) const {
    return (index < split ? first : first + gap) + min(index, last) * block_bytes;
  }
  // For blocks of 256: 16 bytes into each quad, from `step` further on for a block's second quad.
  INLINE Words quads(int at, int step) const {
    const auto field = [&](int octet) INLINED { return (*this)[octet] + at; };
    if (step == 0) return load_octets<true>(field);
    if (step == 16) return load_octets<false>(field);
    return load_quads([&](int quad) INLINED { return (*this)[quad / 2] + at + quad % 2 * step; });
  }
  INLINE Floats half_of_256(int at) const {
    const Words pairs = Words(spread_half_pairs(
        [&](int octet) INLINED { return load<uint32_t>((*this)[octet] + (at ? at - 2 : 0)); }));
    return Floats(at ? pick_lanes<1, 1, 1, 1>(pairs, pairs) : pick_lanes<0, 0, 0, 0>(pairs, pairs));
  }
  // For blocks of 256, a field with kBytes for each group: a group's in the low end of its lane.
  template <int kBytes>
  INLINE Words each_group(int at) const {
    if constexpr (kBytes == 4) return quads(at, 16);
    return bytes(at, [](int group) { return group * kBytes; }, kBytes);
  }
  // The same for eight bytes.
  INLINE void each_group(int at, Words& first, Words& second) const {
    const Words early = quads(at, 32), late = quads(at + 16, 32);
    first = pick_lanes<0, 2, 0, 2>(early, late);
    second = pick_lanes<1, 3, 1, 3>(early, late);
  }
  // For blocks of 256: `count` bytes from `at + place(group)`, out of a field of at most 16.
  template <class Place>
  INLINE Words bytes(int at, Place place, int count) const {
    const int start = min(at, block_bytes - 16);
    return pick_bytes(
        quads(start, 0), lane_words([&](int lane) INLINED {
          const uint32_t indices = (at - start + place(lane % 8)) * 0x01010101u + 0x03020100;
          return count == 4 ? indices
                            : (indices & ((1u << 8 * count) - 1)) | 0x80808080 << 8 * count;
        }));
  }
  // For blocks of 32: four words from each.
  INLINE void columns(int at, Words* out) const {
    load_columns([&](int lane) INLINED { return (*this)[lane] + at; }, out);
  }
  INLINE Floats half_of_32(int at) const {
    return to_floats(
        each_lane<Halves>([&](int lane) INLINED { return load<Half>((*this)[lane] + at); }));
  }
};

constexpr int kNoZero = -1;

template <int kWeights, int kBytes, int kLargestLevel, int kPartsOfGroup = 1>
struct Quantised {
  static constexpr int kBlockWeights = kWeights, kBlockBytes = kBytes;
  static constexpr int kLargest = kLargestLevel, kParts = kPartsOfGroup;
  static constexpr int kCodebookEntries = 0;
  // The level that always stands for zero. A format that names it has quicker tiles.
  static constexpr int kZero = kLargest != kSignedBytes ? kNoZero : kDotTakesAnyByte ? 128 : 0;
  static constexpr bool kQuantised = true;
  using Result = Decoded<kParts>;
};

constexpr uint32_t kNibbles = 0x0F0F0F0F;

// For formats whose levels are int8, once `out` has those and the scale.
INLINE void finish_signed(Decoded<1>& out) {
  if constexpr (!kDotTakesAnyByte) {
    out.offset[0] = Floats{};
  } else {
    UNROLL for (Words& levels : out.levels) levels ^= 0x80808080;
    out.offset[0] = out.scale[0] * -128.0f;
  }
}

INLINE Words by_group(uint32_t step, uint32_t period = 8) {
  return lane_words([&](int lane) INLINED { return lane % period * step; });
}

// For pick_bytes: the byte f(n) for each nibble n.
template <class Fn>
INLINE Words nibble_table(Fn f) {
  return lane_words([&](int lane) INLINED {
    const int n = lane % 4 * 4;
    return f(n) | f(n + 1) << 8 | f(n + 2) << 16 | f(n + 3) << 24;
  });
}

// Eight bits, from byte `which` of each lane, at bit kBit of eight nibbles: bits 0 to 3 in the low
// nibbles of the four bytes, and bits 4 to 7 in the high ones.
template <int kBit>
INLINE Words spread_bits(Words x, int which) {
#if defined(__AVX512VBMI__)
  return bytes_at_bits(x, 0x03020100, 8 * which - kBit) & 0x11111111u << kBit;
#else
  const Words copies = pick_bytes(x, by_group(0x04040404, 4) + which * 0x01010101);
  return (((copies & 0x88442211) + 0x00446677) & 0x88888888) >> (3 - kBit);
#endif
}

// For formats whose levels lie kZero above the weights.
template <int kZero, int kParts>
INLINE void finish_centred(Decoded<kParts>& out) {
  UNROLL for (int part = 0; part < kParts; ++part) out.offset[part] =
      out.scale[part] * float{-kZero};
}

// Sixteen bytes for each group, with its first sixteen weights in the low nibbles.
INLINE void split_nibbles(const Words* packed, Words* levels) {
  UNROLL for (int i = 0; i < 4; ++i) {
    levels[i] = packed[i] & kNibbles;
    levels[4 + i] = packed[i] >> 4 & kNibbles;
  }
}

// `whole` is a constant, so that the blocks of all but a row's last chunk are at fixed offsets.
template <class Format>
INLINE void decode_chunk(const Matrix& matrix, const uint8_t* row, int chunk, bool whole,
                         typename Format::Result& out) {
  constexpr int kBlocks = kChunk / Format::kBlockWeights;
  const int blocks = whole ? kBlocks : matrix.columns / Format::kBlockWeights - chunk * kBlocks;
  const uint8_t* first = row + chunk * kBlocks * Format::kBlockBytes;
  Format::decode({first, Format::kBlockBytes, blocks - 1, matrix.codebook}, out);
}

// The half chunk at `first`, and the one `distance` bytes after it.
template <class Format>
INLINE void decode_two_halves(const Matrix& matrix, const uint8_t* first, ptrdiff_t distance,
                              typename Format::Result& out) {
  constexpr int kHalf = kChunk / 2 / Format::kBlockWeights;
  Format::decode({first, Format::kBlockBytes, 2 * kHalf - 1, matrix.codebook, kHalf,
                  distance - kHalf * Format::kBlockBytes},
                 out);
}

template <class Format, bool kWhole>
[[gnu::noinline]] void decode_chunk_by_call(const Matrix& matrix, const uint8_t* row, int chunk,
                                            typename Format::Result& out) {
  decode_chunk<Format>(matrix, row, chunk, kWhole, out);
}

// For loops that store the result anyway. They share one copy of the decoder.
template <class Format>
INLINE void decode_chunk_to_memory(const Matrix& matrix, const uint8_t* row, int chunk,
                                   typename Format::Result& out) {
  if constexpr (kChunk > Format::kBlockWeights) {
    if (!kTuned || (chunk + 1) * kChunk > matrix.columns) {
      return decode_chunk_by_call<Format, false>(matrix, row, chunk, out);
    }
  }
  decode_chunk_by_call<Format, true>(matrix, row, chunk, out);
}

}  // namespace windlass::WINDLASS_ISA
