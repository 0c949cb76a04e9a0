// AMX operands for Q4_128 weights whose scale changes only between chunks, as in KTransformers'
// files. They stay integers, and meet int8 activations with a scale for each chunk: twice the speed
// of bfloat16, and next to nothing to unpack.
#pragma once

#include "csrc/isa/formats/small_blocks.h"
#include "csrc/isa/slab_product.h"

namespace windlass::WINDLASS_ISA {

// A vector of nibbles makes two steps: its groups' first halves, and then their second ones.
struct ByteOperands {
  static constexpr int kSteps = kGroupWords, kScalesAt = kSteps * kLanes, kRunWords = kScalesAt + 1;
  struct Memory {
    Words weights[kSlabRows][kSteps + 1];
    Words products[2][kSlabRows][2];
    Half half_scales[kSlabRows];
    float scales[kSlabRows];
  };

  static void pack(const float* const* x, int groups, Words* out) {
    Words levels[kLanes][kSteps];
    float scales[kLanes];
    for (int token = 0; token < kLanes; ++token) {
      scales[token] = quantise_run(x[token], groups * kGroup, [&](int at, Ints rounded) INLINED {
        const int group = at / kGroup, i = at % kGroup;
        auto* to = reinterpret_cast<int8_t*>(&levels[token][group / kQuads * 2 + i / 16]);
        store(to + group % kQuads * 16 + i % 16, low_bytes(rounded));
      });
    }
    for (int step = 0; step < steps_for(groups); ++step) {
      transpose_square([&](int token) INLINED { return &levels[token][step]; },
                       [&](int i, Words column) INLINED { out[step * kLanes + i] = column; });
    }
    out[kScalesAt] = load<Words>(scales);
  }

  INLINE void multiply(const Slab& slab, Memory& memory, SquareSums& tiles) const {
    const int steps = steps_for(groups_in(slab.matrix.columns, slab.chunk));
    unpack(slab, steps, memory);
    // The vector unit scales one pair of squares while the tiles work on the next.
    const int share = (kSlabRows + steps - 1) / steps;
    int square = 0;
    for (; square < slab.squares; square += 2) {
      tiles.begin(nullptr, 0, square + 1 < slab.squares);
      tiles.add<kInt8>(memory.weights[0], kSteps + 1, slab.packed + square * kRunWords, kRunWords,
                       steps, [&](int step) INLINED {
                         slab.weights_ahead(), slab.activations_ahead();
                         if (square == 0) return;
                         add_scaled<2>(slab, memory, square - 2, step * share,
                                       min(kSlabRows, (step + 1) * share));
                       });
      tiles.end(memory.products[square / 2 % 2], sizeof memory.products[0][0]);
    }
    with_constant<2>(slab.squares - (square - 2), [&]<int kAcross>() INLINED {
      add_scaled<kAcross>(slab, memory, square - 2, 0, kSlabRows);
    });
  }

 private:
  INLINE static int steps_for(int groups) { return 2 * groups / kQuads; }

  // Levels go to the top of their bytes, where they are signed and sixteen times too large.
  INLINE static void unpack(const Slab& slab, int steps, Memory& memory) {
    constexpr int kBlockVectors = 64 / sizeof(Words);
    const size_t row_bytes = slab.matrix.row_bytes;
    const uint8_t* blocks =
        slab.first_row + slab.chunk * (kChunk / Q4_128::kBlockWeights * Q4_128::kBlockBytes);
    Trickle upcoming = slab.weights_ahead;
    for (int row = 0, rows = slab.rows; row < rows; ++row, blocks += row_bytes) {
      upcoming();
      memory.half_scales[row] = load<Half>(blocks);
      UNROLL for (int i = 0; i < kSteps / 2; ++i) {
        if (2 * i >= steps) break;
        const Words nibbles = load<Words>(blocks + i * sizeof(Words) + 2 * (i / kBlockVectors + 1));
        memory.weights[row][2 * i] = (nibbles << 4 & 0xF0F0F0F0) ^ 0x80808080;
        memory.weights[row][2 * i + 1] = (nibbles & 0xF0F0F0F0) ^ 0x80808080;
      }
    }
    slab.weights_ahead = upcoming;
    for (int row = 0; row < kSlabRows; row += kLanes) {
      store(memory.scales + row, to_floats(load<Halves>(memory.half_scales + row)) / 16.0f);
    }
  }

  template <int kAcross>
  INLINE static void add_scaled(const Slab& slab, const Memory& memory, int square, int first,
                                int end) {
    const SlabSums& products = memory.products[square / 2 % 2];
    SlabSums& sums = slab.sums[square / 2];
    const bool opens_row = slab.chunk == 0;
    Floats x_scales[kAcross];
    UNROLL for (int i = 0; i < kAcross; ++i) {
      x_scales[i] = Floats(slab.packed[(square + i) * kRunWords + kScalesAt]);
    }
    for (int row = first; row < end; ++row) {
      const float scale = memory.scales[row];
      UNROLL for (int i = 0; i < kAcross; ++i) {
        const Floats earlier = opens_row ? Floats{} : Floats(sums[row][i]);
        sums[row][i] = Words(fma(to_floats(products[row][i]), x_scales[i] * scale, earlier));
      }
    }
  }
};

inline void multiply_as_bytes(const Matrix& matrix, const Product& product) {
  SlabProduct<ByteOperands>(matrix, product).run({});
}

}  // namespace windlass::WINDLASS_ISA
