// Products with many tokens. A tile of weights is unpacked once, one row to a lane, into the
// level-1 cache, and a micro-kernel that knows no format runs over it.
#pragma once

#include "csrc/isa/formats/floats.h"
#include "csrc/isa/panel.h"
#include "csrc/isa/quantise.h"

namespace windlass::WINDLASS_ISA {

constexpr int kTileVectors = 2;
constexpr int kTileRows = kTileVectors * kLanes;
constexpr int kTileBytes = 16384;  // of levels or floats
static_assert(kMaxTileRows % kTileRows == 0);

// Fetches the next tile's rows from RAM, a little at a time, while this one is multiplied.
struct Prefetcher {
  const uint8_t* next;
  const uint8_t* end;
  const uint8_t* due = next;

  INLINE void advance(int lines) {
    if (next >= end) return;
    UNROLL for (int i = 0; i < lines; ++i) __builtin_prefetch(next + 64 * i, 0, 2);
    next += 64 * lines;
  }

  // After unpacking that much of this tile. Few tokens leave the micro-kernel too little time.
  INLINE void keep_pace(int bytes) {
    for (due += bytes; next < due; next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// With kCentred there are no offsets: a level of 128 is zero, or else levels are signed.
template <int kLargest, int kParts, bool kCentred>
struct IntegerTile {
  static_assert(!kCentred || kParts == 1);
  static constexpr int kColumns = kTileBytes / kTileRows;
  static constexpr int kTokens = !kTuned ? 1 : kRegisters == 32 ? 6 : 4;
  static constexpr int kSteps = kGroupWords / kParts;
  static constexpr int kFields = sizeof(Decoded<kParts>) / sizeof(Words) - kCentred;

  // For each group, the fields of Decoded.
  Words groups[kColumns / kGroup][kFields][kTileVectors];

  template <class Format>
  void unpack(const Matrix& matrix, const uint8_t* const* rows, int first_column, int columns,
              Prefetcher& prefetcher) {
    for (int chunk = 0; chunk < chunks_of(columns); ++chunk) {
      for (int v = 0; v < kTileVectors; ++v) {
        Decoded<kParts> decoded[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          decode_chunk_to_memory<Format>(matrix, rows[v * kLanes + lane],
                                         first_column / kChunk + chunk, decoded[lane]);
          prefetcher.keep_pace(min(kChunk, columns - chunk * kChunk) / Format::kBlockWeights *
                               Format::kBlockBytes);
        }
        transpose(decoded, chunk * kLanes, v, (128 - Format::kZero) * 0x01010101u);
      }
    }
  }

  [[gnu::noinline]] void transpose(const Decoded<kParts>* decoded, int first_group, int v,
                                   uint32_t to_centre) {
    for (int field = 0; field < kFields; ++field) {
      const uint32_t shift = kCentred && kDotTakesAnyByte && field < kGroupWords ? to_centre : 0;
      transpose_square(
          [&](int lane) INLINED { return reinterpret_cast<const Words*>(decoded + lane) + field; },
          [&](int i, Words column) INLINED { groups[first_group + i][field][v] = column + shift; });
    }
  }

  template <int kCount>
  [[gnu::noinline]] void multiply(const Product& product, int token, int first_column, int columns,
                                  float* out, Prefetcher& shared) const {
    const void* const* inputs = product.inputs + token;
    const size_t stride = product.stride;
    Prefetcher prefetcher = shared;
    const uint8_t* x[kCount];
    Floats sums[kCount][kTileVectors];
    UNROLL for (int t = 0; t < kCount; ++t) {
      x[t] = static_cast<const uint8_t*>(inputs[t]) + quantised_bytes(first_column);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[t][v] = first_column ? load<Floats>(out + t * stride + v * kLanes) : Floats{};
      }
    }
    for (size_t group = 0; group < size_t(columns) / kGroup; ++group) {
      const size_t lane_at = group / kLanes * sizeof(QuantisedChunk) + group % kLanes * 4;
      const auto field_of_x = [&](int t, int field) INLINED {
        return splat_word(x[t] + lane_at + field * sizeof(Words));
      };
      const auto& weights = groups[group];
      prefetcher.advance(2);
      // With few registers, they are better spent on the integer sums.
      if constexpr (kRegisters == 16) asm("" : "+m"(sums));
      UNROLL for (int part = 0; part < kParts; ++part) {
        ByteDot<kLargest, kSteps> dots[kCount][kTileVectors];
        if constexpr (kCentred && kDotTakesAnyByte) {
          UNROLL for (int t = 0; t < kCount; ++t) {
            UNROLL for (auto& dot : dots[t]) dot.sum = Ints(field_of_x(t, kGroupWords + 4));
          }
        }
        constexpr int kBurst = ByteDot<kLargest, kSteps>::kBurst;
        UNROLL for (int burst = 0; burst < kSteps; burst += kBurst) {
          UNROLL for (int t = 0; t < kCount; ++t) {
            UNROLL for (int step = burst; step < burst + kBurst; ++step) {
              const int word = part * kSteps + step;
              const Words levels = field_of_x(t, word);
              UNROLL for (int v = 0; v < kTileVectors; ++v) {
                dots[t][v].add(step, weights[word][v], levels);
              }
            }
          }
        }
        UNROLL for (int t = 0; t < kCount; ++t) {
          const Floats x_scale = Floats(field_of_x(t, kGroupWords));
          const Floats x_sum = Floats(field_of_x(t, kGroupWords + 1 + (kParts == 1 ? 2 : part)));
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            const Floats scale = Floats(weights[kGroupWords + part][v]);
            if constexpr (!kCentred) {
              sums[t][v] = fma(Floats(weights[kGroupWords + kParts + part][v]), x_sum, sums[t][v]);
            }
            sums[t][v] = fma(to_floats(dots[t][v].sum), scale * x_scale, sums[t][v]);
          }
        }
      }
    }
    UNROLL for (int t = 0; t < kCount; ++t) {
      UNROLL for (int v = 0; v < kTileVectors; ++v)
          store(out + t * stride + v * kLanes, sums[t][v]);
    }
    shared = prefetcher;
  }
};

template <class Format>
using IntegerTileFor =
    IntegerTile<widest_like(Format::kLargest, kGroupWords / Format::kParts), Format::kParts,
                kDotTakesAnyByte ? Format::kZero != kNoZero : Format::kZero == 0>;

struct FloatTile {
  static constexpr int kColumns = kTileBytes / kTileRows / sizeof(float);
  static constexpr int kTokens = kPanelRows;

  Words values[kColumns][kTileVectors];

  template <class Format>
  void unpack(const Matrix&, const uint8_t* const* rows, int first_column, int columns,
              Prefetcher& prefetcher) {
    for (int v = 0; v < kTileVectors; ++v) {
      for (int column = 0; column < columns; column += kLanes) {
        prefetcher.keep_pace(kLanes * kLanes * Format::kBlockBytes / Format::kBlockWeights);
        Floats decoded[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          decoded[lane] = float_weights<Format>(rows[v * kLanes + lane], first_column + column);
        }
        transpose_square([&](int lane) INLINED { return decoded + lane; },
                         [&](int i, Words each) INLINED { values[column + i][v] = each; });
      }
    }
  }

  template <int kCount>
  [[gnu::noinline]] void multiply(const Product& product, int token, int first_column, int columns,
                                  float* out, Prefetcher& prefetcher) const {
    const void* const* inputs = product.inputs + token;
    prefetcher.advance(16);
    multiply_panel<kCount, kTileVectors>(
        [&](int t) INLINED { return static_cast<const float*>(inputs[t]) + first_column; },
        [&](int k, int v) INLINED { return Floats(values[k][v]); }, columns, first_column > 0, out,
        product.stride);
  }
};

template <class Format, class Tile>
void multiply_tiles(const Matrix& matrix, const Product& product) {
  Tile tile;
  for (int first = 0; first < product.rows; first += kTileRows) {
    const uint8_t* rows[kTileRows];
    for (int i = 0; i < kTileRows; ++i) {
      const int row = product.first_row + min(first + i, product.rows - 1);
      rows[i] = matrix.data + row * matrix.row_bytes;
    }
    const uint8_t* next_tile = rows[kTileRows - 1] + matrix.row_bytes;
    Prefetcher prefetcher{next_tile, next_tile + kTileRows * matrix.row_bytes};
    for (int column = 0; column < matrix.columns; column += Tile::kColumns) {
      const int columns = min(Tile::kColumns, matrix.columns - column);
      tile.template unpack<Format>(matrix, rows, column, columns, prefetcher);
      for (int token = 0, count; token < product.tokens; token += count) {
        // A last call with few tokens would have too few sums in flight.
        const int left = product.tokens - token;
        count = left <= Tile::kTokens ? left : min(Tile::kTokens, (left + 1) / 2);
        float* out = product.out + token * product.stride + first;
        with_constant<Tile::kTokens>(count, [&]<int kCount>() INLINED {
          tile.template multiply<kCount>(product, token, column, columns, out, prefetcher);
        });
      }
    }
  }
}

}  // namespace windlass::WINDLASS_ISA
