// Products with many tokens for blocks of 256 weights, on AVX-512. A block is rounded to bytes with
// one scale while it is unpacked, so that its groups' scales and offsets cost the micro-kernel
// nothing. docs/cpu.md has what that costs in accuracy.
#pragma once

#include "csrc/isa/tiles.h"

namespace windlass::WINDLASS_ISA {

static_assert(kLanes == 16, "a vector holds a block of each of two rows");

class RoundedTile {
 public:
  static constexpr int kColumns = kChunk, kTokens = 6;

  // Packed activations have one of these for each chunk and, within that, each token.
  static constexpr int kBlock = 256, kBlocks = kColumns / kBlock;
  static constexpr int kRun = 64;  // activations with one scale
  struct alignas(64) Inputs {
    int8_t levels[kColumns];
    float scales[kColumns / kRun];
    float starts[kBlocks];  // of the sums, since weights lie 128 above their values
  };

  static size_t packed_bytes(int tokens, int columns) {
    return sizeof(Inputs) * tokens * chunks_of(columns);
  }

  static void pack(const float* const* rows, int first, int tokens, int columns, void* packed) {
    for (int token = first; token < min(first + kPackTokens, tokens); ++token) {
      for (int block = 0; block < columns / kBlock; ++block) {
        Inputs& out = static_cast<Inputs*>(packed)[size_t(block / kBlocks) * tokens + token];
        Floats sum{};
        UNROLL for (int run = 0; run < kBlock; run += kRun) {
          const int at = block % kBlocks * kBlock + run;
          Ints levels{};
          const float scale = quantise_run(rows[token - first] + block * kBlock + run, kRun,
                                           [&](int i, Ints rounded) INLINED {
                                             store(out.levels + at + i, low_bytes(rounded));
                                             levels += rounded;
                                           });
          out.scales[at / kRun] = scale;
          sum = fma(to_floats(levels), splat(scale), sum);
        }
        out.starts[block % kBlocks] = -128 * sum_lanes(sum);
      }
    }
  }

  template <class Format>
  void unpack(const Matrix& matrix, const uint8_t* const* rows, int first_column, int columns,
              Prefetcher& prefetcher) {
    for (int block = 0; block < columns / kBlock; ++block) {
      const size_t at = (first_column / kBlock + block) * Format::kBlockBytes;
      for (int v = 0; v < kTileVectors; ++v) {
        const uint8_t* const* of_lane = rows + v * kLanes;
        typename Format::Result decoded[kBlockGroups];
        for (int i = 0; i < kBlockGroups; ++i) {
          decode_two_halves<Format>(matrix, of_lane[i] + at, of_lane[i + 8] - of_lane[i],
                                    decoded[i]);
          prefetcher.keep_pace(2 * Format::kBlockBytes);
        }
        round(decoded, Format::kLargest, blocks_[block], v);
      }
    }
  }

  template <int kCount>
  INLINE void multiply(const Product& product, int token, int first_column, int columns, float* out,
                       Prefetcher& prefetcher) const {
    const Inputs* x = static_cast<const Inputs*>(product.inputs[0]) +
                      size_t(first_column / kColumns) * product.tokens + token;
    multiply<kCount>(x, columns / kBlock, first_column > 0, out, product.stride, prefetcher);
  }

 private:
  static constexpr int kBlockGroups = kBlock / kGroup;
  struct Block {
    Words levels[kBlock / 4][kTileVectors];
    Floats scales[kTileVectors];
  };

  // Calls put(group, vector) with a row in each lane.
  template <class Field, class Put>
  INLINE static void by_rows(Field of_pair, Put put) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Words four[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        four[i] = interleave_quads(Words(of_pair(i)), Words(of_pair(i + 4)), half);
      }
      transpose_quads(four);
      UNROLL for (int i = 0; i < 4; ++i) put(4 * half + i, four[i]);
    }
  }

  template <int kParts>
  [[gnu::noinline]] static void round(const Decoded<kParts>* decoded, int top_level, Block& out,
                                      int v) {
    const Floats top = splat(top_level), middle = splat(top_level / 2);
    Floats scales[kParts][kBlockGroups], offsets[kParts][kBlockGroups];
    Ints largest_bits{};
    UNROLL for (int part = 0; part < kParts; ++part) {
      by_rows([&](int i) INLINED { return decoded[i].scale[part]; },
              [&](int group, Words each) INLINED { scales[part][group] = Floats(each); });
      by_rows([&](int i) INLINED { return decoded[i].offset[part]; },
              [&](int group, Words lowest) INLINED {
                offsets[part][group] = Floats(lowest);
                const Words highest = Words(fma(scales[part][group], top, Floats(lowest)));
                largest_bits = max_magnitude(max_magnitude(largest_bits, lowest), highest);
              });
    }
    const Floats largest = Floats(largest_bits);
    const Floats inverse = largest > 1e-30f ? 127.0f * 256 / largest : Floats{};
    out.scales[v] = largest * (1.0f / 127);

    // In 16 bits, of which the low eight are a fraction.
    using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
    const auto twice = [](Ints x) INLINED {
      return Pairs(pick_bytes(Words(x), by_group(0x04040404, 4) + 0x01000100));
    };
    UNROLL for (int part = 0; part < kParts; ++part) {
      Pairs steps[kBlockGroups], starts[kBlockGroups];
      UNROLL for (int group = 0; group < kBlockGroups; ++group) {
        const Floats exact = scales[part][group] * inverse;
        const Ints step = nearest(exact);
        const Floats start = fma(offsets[part][group], inverse, splat(128.5f * 256));
        steps[group] = twice(step);
        starts[group] = twice(nearest(fma(exact - to_floats(step), middle, start)));
      }
      for (int word = part * kGroupWords / kParts; word < (part + 1) * kGroupWords / kParts;
           ++word) {
        by_rows([&](int i) INLINED { return decoded[i].levels[word]; },
                [&](int group, Words levels) INLINED {
                  const Pairs even = (Pairs(levels) & 255) * steps[group] + starts[group];
                  const Pairs odd = (Pairs(levels) >> 8) * steps[group] + starts[group];
                  out.levels[group * kGroupWords + word][v] =
                      merge_bytes(Words(odd), 0b0101, Words(even), 0x00030001);
                });
      }
    }
  }

  template <int kCount>
  [[gnu::noinline]] void multiply(const Inputs* x, int blocks, bool accumulate, float* out,
                                  size_t stride, Prefetcher& shared) const {
    Prefetcher prefetcher = shared;
    const uint8_t* upcoming = reinterpret_cast<const uint8_t*>(x + kCount);
    for (int block = 0; block < blocks; ++block, accumulate = true) {
      const Block& weights = blocks_[block];
      Floats sums[kCount][kTileVectors];
      UNROLL for (int t = 0; t < kCount; ++t) {
        UNROLL for (Floats& sum : sums[t]) sum = splat(x[t].starts[block]);
      }
      for (size_t run = 0; run < kBlock / kRun; ++run) {
        const size_t x_run = block * (kBlock / kRun) + run;
        prefetcher.advance(kRun / 16);
        constexpr int kLines = kCount * sizeof(Inputs) * kRun / kColumns / 64 + 1;
        UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(upcoming + 64 * line);
        upcoming += 64 * kLines;
        ByteDot<kSignedBytes, kRun / 4> dots[kCount][kTileVectors];
        UNROLL for (int step = 0; step < kRun / 4; ++step) {
          UNROLL for (int t = 0; t < kCount; ++t) {
            const Words levels = splat_word(x[t].levels + x_run * kRun + 4 * step);
            UNROLL for (int v = 0; v < kTileVectors; ++v) {
              dots[t][v].add(step, weights.levels[run * (kRun / 4) + step][v], levels);
            }
          }
        }
        UNROLL for (int t = 0; t < kCount; ++t) {
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            sums[t][v] = fma(to_floats(dots[t][v].sum), splat(x[t].scales[x_run]), sums[t][v]);
          }
        }
      }
      UNROLL for (int t = 0; t < kCount; ++t) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          float* at = out + t * stride + v * kLanes;
          store(at, fma(sums[t][v], weights.scales[v], accumulate ? load<Floats>(at) : Floats{}));
        }
      }
    }
    shared = prefetcher;
  }

  Block blocks_[kBlocks];
};

constexpr Packing kRoundedPacking{RoundedTile::packed_bytes, RoundedTile::pack};

}  // namespace windlass::WINDLASS_ISA
