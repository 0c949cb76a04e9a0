// Operands for any format: weights become bfloat16, so that no scale interrupts the sums.
//
// A chunk's columns may be summed in any order. Quantised weights keep the one that their decoders
// give, each group's first pair and then each group's second, and activations are packed to match.
#pragma once

#include "csrc/isa/formats/floats.h"
#include "csrc/isa/slab_product.h"

namespace windlass::WINDLASS_ISA {

constexpr int kGroupPairs = kGroup / 2;
// The extra vector keeps rows from sharing cache sets, and takes what a short chunk's stores spill.
constexpr int kSlabStride = kGroupPairs + 1;

template <int kParts>
INLINE void write_pairs(const Decoded<kParts>& weights, int groups, Words* out) {
  // Cutting a float short is far cheaper than rounding it. This adds what it loses on average.
  constexpr float kAllowance = 1 + 0.72f / 256;
  UNROLL for (int part = 0; part < kParts; ++part) {
    const Floats scale = weights.scale[part] * kAllowance;
    const Floats offset = fma(scale, splat(-kByteBase), weights.offset[part] * kAllowance);
    UNROLL for (int i = 0; i < kGroupPairs / kParts; ++i) {
      const int pair = part * kGroupPairs / kParts + i;
      const auto weight = [&](int which) INLINED {
        return Words(
            fma(byte_above_base(weights.levels[pair / 2], pair % 2 * 2 + which), scale, offset));
      };
      store(reinterpret_cast<uint32_t*>(out) + pair * groups, pair_tops(weight(0), weight(1)));
    }
  }
}

template <int kParts>
[[gnu::noinline]] void write_pairs_by_call(const Decoded<kParts>& weights, int groups, Words* out) {
  write_pairs(weights, groups, out);
}

template <class Format>
void unpack_slab(const Slab& slab, Words* out) {
  const Matrix matrix = slab.matrix;
  const uint8_t* row = slab.first_row;
  const int count = slab.rows, chunk = slab.chunk;
  Trickle upcoming = slab.weights_ahead;
  const int groups = groups_in(matrix.columns, chunk);
  for (int i = 0; i < count; ++i, row += matrix.row_bytes, out += kSlabStride) {
    upcoming();
    if constexpr (!Format::kQuantised) {
      for (int at = 0; at < groups * kGroupPairs / kLanes; ++at) {
        const size_t column = chunk * kChunk + 2 * kLanes * at;
        out[at] = std::is_same_v<Format, BF16>
                      ? load<Words>(row + 2 * column)
                      : narrow(float_weights<Format>(row, column),
                               float_weights<Format>(row, column + kLanes));
      }
    } else if (typename Format::Result weights; kTuned && groups == kLanes) {
      decode_chunk<Format>(matrix, row, chunk, true, weights);
      write_pairs(weights, kLanes, out);
    } else {
      typename Format::Result stored;
      decode_chunk_to_memory<Format>(matrix, row, chunk, stored);
      write_pairs_by_call(stored, groups, out);
    }
  }
  slab.weights_ahead = upcoming;
}

struct HalfOperands {
  static constexpr int kSteps = kGroupPairs, kRunWords = kSteps * kLanes;
  using Memory = Words[kSlabRows][kSlabStride];

  void (*unpack)(const Slab&, Words*);

  INLINE void multiply(const Slab& slab, Memory& weights, SquareSums& tiles) const {
    unpack(slab, weights[0]);
    const bool stay_in_tiles = slab.squares <= 2;
    const int steps = groups_in(slab.matrix.columns, slab.chunk) * kGroupPairs / kLanes;
    for (int square = 0; square < slab.squares; square += 2) {
      SlabSums& sums = slab.sums[square / 2];
      if (!stay_in_tiles || slab.opens_panel) {
        tiles.begin(slab.chunk ? sums : nullptr, sizeof sums[0], square + 1 < slab.squares);
      }
      tiles.add<kBfloat16>(weights[0], kSlabStride, slab.packed + square * kRunWords, kRunWords,
                           steps,
                           [&](int) INLINED { slab.weights_ahead(), slab.activations_ahead(); });
      if (!stay_in_tiles || slab.closes_panel) tiles.end(sums, sizeof sums[0]);
    }
  }
};

template <bool kQuantised>
struct HalfActivations : HalfOperands {
  static void pack(const float* const* x, int groups, Words* out) {
    for (int pair = 0; pair < groups * kGroupPairs; pair += kLanes) {
      Words pairs[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        pairs[lane] =
            narrow(load<Floats>(x[lane] + 2 * pair), load<Floats>(x[lane] + 2 * pair + kLanes));
      }
      Words* to = out + (kQuantised ? pair % kGroupPairs * groups + pair / kGroupPairs : pair);
      transpose_square([&](int lane) INLINED { return pairs + lane; },
                       [&](int i, Words column)
                           INLINED { to[i * (kQuantised ? groups : 1)] = column; });
    }
  }
};

template <class Format>
void multiply_as_halves(const Matrix& matrix, const Product& product) {
  SlabProduct<HalfOperands>(matrix, product).run({unpack_slab<Format>});
}

}  // namespace windlass::WINDLASS_ISA
