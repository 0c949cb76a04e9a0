// Looks up the grid of a codebook, which `cpu_codebook` in engine/formats.py describes.
#pragma once

#include "csrc/isa/formats/decoding.h"

namespace windlass::WINDLASS_ISA {

constexpr int kValueWords = 4;  // before the grid

// Four indices for each group, in 16 bits each: the first and third, and the second and fourth.
struct Indices {
  Words even, odd;

#if defined(__AVX512VBMI__)
  struct Bytes {
    Words low, high;
  };
  INLINE Bytes bytes() const {
    return {merge_bytes(even, 0b1010, odd, 0x02000000), merge_bytes(odd, 0b0101, even, 0x00030001)};
  }
#endif
};

template <int kBits, int kStep>
struct TopsOfBytes {
  uint32_t tops[8 / kStep][256] = {};

  constexpr TopsOfBytes() {
    for (int i = 0; i < 8 / kStep; ++i) {
      for (int byte = 0; byte < 256; ++byte)
        tops[i][byte] = (byte >> i * kStep) % (1 << kBits) << 8;
    }
  }
};
template <int kBits, int kStep>
constexpr TopsOfBytes<kBits, kStep> kTopsOfBytes;

// Each of these two says where a block of 256 keeps its indices into a grid: one(), for a group's
// i-th, and all() for the four from `first` on of each group.

// A group has kCount low bytes from kAt on, and kBits more for each, kStep apart from kTopsAt on.
template <int kAt, int kCount, int kTopsAt = 0, int kBits = 0, int kStep = kBits>
struct SplitIndices {
  static constexpr int kEntries = 256 << kBits, kTopBytes = (kCount * kStep + 7) / 8;

  INLINE static uint32_t one(const uint8_t* block, int group, int i) {
    const uint8_t* tops = block + kTopsAt + kTopBytes * group;
    const uint32_t low = block[kAt + kCount * group + i];
    if constexpr (kBits == 0) {
      return low;
    } else if constexpr (8 % kStep) {
      return low | (uint32_t{load<Half>(tops)} << 8 >> kStep * i & (kEntries - 256));
    } else {
      // One load does the work of three instructions.
      return low | kTopsOfBytes<kBits, kStep>.tops[i % (8 / kStep)][tops[i * kStep / 8]];
    }
  }

  INLINE static Indices all(Blocks blocks, int first) {
    Words bytes[2];
    if constexpr (kCount == 4) {
      bytes[0] = blocks.each_group<4>(kAt);
    } else {
      blocks.each_group(kAt, bytes[0], bytes[1]);
    }
    Indices indices{bytes[first / 4] & 0x00FF00FF, bytes[first / 4] >> 8 & 0x00FF00FF};
    if constexpr (kBits > 0) {
      constexpr uint32_t kMask = (kEntries - 256) * 0x10001;
      const Words tops = blocks.each_group<kTopBytes>(kTopsAt) >> kStep * first;
      const Words both = (tops & ((1 << 2 * kStep) - 1)) | tops << (16 - 2 * kStep);
      indices.even |= both << 8 & kMask;
      indices.odd |= both << (8 - kStep) & kMask;
    }
    return indices;
  }
};

// The low nine bits of each 16.
template <int kAt>
struct NineBitIndices {
  static constexpr int kEntries = 512;

  INLINE static uint32_t one(const uint8_t* block, int group, int i) {
    return load<Half>(block + kAt + 8 * group + 2 * i) & 511;
  }

  INLINE static Indices all(Blocks blocks, int) {
    Words early, late;
    blocks.each_group(kAt, early, late);
    return {pair_tops(early << 16, late << 16) & 0x01FF01FF, pair_tops(early, late) & 0x01FF01FF};
  }
};

// Four of the grid's entries for each group. Their codes have kCodeBits.
template <class Where, int kCodeBits = 2>
INLINE void look_up(Blocks blocks, Words* entries, int first = 0) {
  const int32_t* grid = blocks.codebook + kValueWords;
#if defined(__AVX512VBMI__)
  constexpr int kEntries = Where::kEntries;
  const auto [low, high] = Where::all(blocks, first).bytes();
  const auto* tables = reinterpret_cast<const uint8_t*>(grid + kEntries);
  const Indices planes{look_up_bytes<kEntries>(tables, low, high),
                       look_up_bytes<kEntries>(tables + kEntries, low, high)};
  const auto [even, odd] = planes.bytes();
  UNROLL for (int i = 0; i < 4; ++i) {
    entries[i] =
        bytes_at_bits(i % 2 ? odd : even, 0x08000800 + kCodeBits * 0x01010000, i / 2 * 16) &
        (kCodeBits == 2 ? 0x33333333 : kNibbles);
  }
#elif defined(GATHERS)
  const Indices indices = Where::all(blocks, first);
  UNROLL for (int i = 0; i < 4; ++i) {
    entries[i] = gather(grid, (i % 2 ? indices.odd : indices.even) >> i / 2 * 16 & 0xFFFF);
  }
#else
  UNROLL for (int i = 0; i < 4; ++i) {
    entries[i] =
        load_lanes([&](int lane) INLINED { return grid + Where::one(blocks[0], lane, first + i); });
  }
#endif
}

// For the grid of IQ1_S and IQ1_M: a group's 32 codes, from bit kAt of a byte each.
template <class Where, int kAt>
INLINE void look_up_ternary(Blocks blocks, Words* codes) {
  constexpr uint32_t kMask = 0x03030303 << kAt;
#if defined(__AVX512VBMI__)
  const auto [low, high] = Where::all(blocks, 0).bytes();
  const auto* early = reinterpret_cast<const uint8_t*>(blocks.codebook + kValueWords + 2048);
  const uint8_t *first_runs = early + 2048, *starts = first_runs + 256, *runs = starts + 256;
  const Words eighth = high << 5 | (low >> 3 & 0x1F1F1F1F);
  const Words up_to = nibble_table([](int n) { return (2 << n % 8) - 1; });
  const Words begun =
      look_up_bytes<256>(starts, eighth, Words{}) & pick_bytes(up_to, low & kNibbles);
  const Words run = look_up_bytes<256>(first_runs, eighth, Words{}) + count_bits_of_bytes(begun);
  const Words planes[] = {look_up_bytes<2048>(early, low, high),
                          look_up_bytes<128>(runs, run, Words{})};
  UNROLL for (int i = 0; i < kGroupWords; ++i) {
    codes[i] = bytes_at_bits(planes[i % 2], 0x06040200, i / 2 * 8 - kAt) & kMask;
  }
#else
  Words entries[4];
  look_up<Where>(blocks, entries);
  UNROLL for (int i = 0; i < 4; ++i) {
    codes[2 * i] = entries[i] << kAt & kMask;
    codes[2 * i + 1] = entries[i] >> (4 - kAt) & kMask;
  }
#endif
}

}  // namespace windlass::WINDLASS_ISA
