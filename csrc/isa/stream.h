// Products with a few tokens. Memory sets the pace, so weights are read once and never stored.
#pragma once

#include "csrc/isa/quantise.h"

namespace windlass::WINDLASS_ISA {

// Rows are read in order, but one stream leaves the hardware's prefetchers underused: they work a
// page at a time. So the next few pages are requested in turns, as if each were a stream.
// That is for Intel's: Zen 5, the set with BF16, reads 40% faster with one stream from far ahead.
class ReadAhead {
 public:
  ReadAhead(const uint8_t* start, const uint8_t* horizon)
      : at_(reinterpret_cast<uintptr_t>(start) & -kStep),
        horizon_(reinterpret_cast<uintptr_t>(horizon)) {}

  INLINE void advance_to(const uint8_t* end) {
    for (; at_ < reinterpret_cast<uintptr_t>(end); at_ += kStep) {
      if constexpr (kOneStream) {
        if (at_ + 2 * kPage < horizon_) fetch<3>(at_ + 2 * kPage);
        continue;
      }
      const uintptr_t turn = at_ % kWindow / kStep;
      const uintptr_t far =
          (at_ & -kWindow) + kWindow + turn % kPages * kPage + turn / kPages * kStep;
      if (far < horizon_) fetch<2>(far);
      fetch<3>(at_ + kNear);
    }
  }

 private:
#if defined(__AVX512BF16__)
  static constexpr bool kOneStream = true;
#else
  static constexpr bool kOneStream = false;
#endif
  static constexpr uintptr_t kPage = 4096, kPages = kLanes / 2, kWindow = kPages * kPage;
  static constexpr uintptr_t kStep = 256, kNear = 1024;

  template <int kLocality>
  INLINE static void fetch(uintptr_t at) {
    UNROLL for (uintptr_t line = 0; line < kStep; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(at + line), 0, kLocality);
    }
  }

  uintptr_t at_, horizon_;
};

template <class Format>
INLINE Floats add_chunk(const typename Format::Result& weights, const QuantisedChunk& x,
                        Floats sum) {
  constexpr int kParts = Format::kParts, kSteps = kGroupWords / kParts;
  UNROLL for (int part = 0; part < kParts; ++part) {
    // One long chain of VNNI sums would leave the processor waiting.
    constexpr int kChain = kDotTakesAnyByte ? 4 : kSteps;
    ByteDot<Format::kLargest, kChain> dots[kSteps / kChain];
    UNROLL for (int step = 0; step < kSteps; ++step) {
      const int word = part * kSteps + step;
      dots[step / kChain].add(step % kChain, weights.levels[word], x.levels[word]);
    }
    const Ints dot = kChain < kSteps ? dots[0].sum + dots[kSteps / kChain - 1].sum : dots[0].sum;
    sum = fma(weights.offset[part], x.sum<kParts>(part), sum);
    sum = fma(to_floats(dot), weights.scale[part] * x.scale, sum);
  }
  return sum;
}

// Adds one piece of a row to each token's sum.
template <class Format>
struct QuantisedPiece {
  static constexpr int kWeights = kChunk;

  template <int kMostTokens, bool kInline>
  INLINE static void add(const Matrix& matrix, const uint8_t* row, int chunk,
                         const void* const* inputs, int tokens, Floats* sums) {
    typename Format::Result weights;
    if constexpr (kInline) {
      decode_chunk<Format>(matrix, row, chunk, true, weights);
    } else {
      decode_chunk_to_memory<Format>(matrix, row, chunk, weights);
    }
    UNROLL for (int token = 0; token < kMostTokens; ++token) {
      if (token == tokens) break;
      const QuantisedChunk& x = static_cast<const QuantisedChunk*>(inputs[token])[chunk];
      sums[token] = add_chunk<Format>(weights, x, sums[token]);
    }
  }
};

template <class Format>
struct FloatPiece {
  static constexpr int kWeights = Format::kBlockWeights > kGroup ? Format::kBlockWeights : kGroup;

  template <int kMostTokens, bool>
  INLINE static void add(const Matrix&, const uint8_t* row, size_t piece, const void* const* inputs,
                         int tokens, Floats* sums) {
    // Enough for one token's chain of sums to keep up with memory, and few enough for registers.
    constexpr int kVectors = kWeights / kLanes < 8 ? kWeights / kLanes : 8;
    const uint8_t* blocks = row + piece * (kWeights / Format::kBlockWeights * Format::kBlockBytes);
    const Floats scale = splat(Format::scale(blocks, 0));
    UNROLL for (int first = 0; first < kWeights; first += kVectors * kLanes) {
      Floats weights[kVectors];
      UNROLL for (int i = 0; i < kVectors; ++i) {
        weights[i] = Format::decode(blocks, first + i * kLanes);
      }
      UNROLL for (int token = 0; token < kMostTokens; ++token) {
        if (token == tokens) break;
        const float* x = static_cast<const float*>(inputs[token]) + piece * kWeights + first;
        Floats dot = weights[0] * load<Floats>(x);
        UNROLL for (int i = 1; i < kVectors; ++i) {
          dot = fma(weights[i], load<Floats>(x + i * kLanes), dot);
        }
        sums[token] = fma(dot, scale, sums[token]);
      }
    }
  }
};

// Where rows end in the middle of a chunk, the ends of two rows share one, so no lane is idle.
template <class Format>
class SharedEnds {
 public:
  SharedEnds(const Matrix& matrix, const void* input) {
    if (matrix.columns % kChunk != kChunk / 2) return;
    const auto& last = static_cast<const QuantisedChunk*>(input)[matrix.columns / kChunk];
    for (size_t at = 0; at < sizeof last; at += sizeof(Floats)) {
      const Floats field = load<Floats>(reinterpret_cast<const uint8_t*>(&last) + at);
      store(reinterpret_cast<uint8_t*>(&x_) + at, is_low() ? field : swap_quads(field, kQuads / 2));
    }
  }

  // The sum over the end of row `i` of `count`, which must be asked for in order.
  INLINE Floats sum(const Matrix& matrix, const uint8_t* row, int i, int count) {
    if (i % 2) return is_low() ? swap_quads(both_, kQuads / 2) : Floats{};
    typename Format::Result weights;
    constexpr int kEndBytes = kChunk / 2 / Format::kBlockWeights * Format::kBlockBytes;
    decode_two_halves<Format>(matrix, row + matrix.row_bytes - kEndBytes,
                              i + 1 < count ? matrix.row_bytes : 0, weights);
    both_ = add_chunk<Format>(weights, x_, Floats{});
    return is_low() ? both_ : Floats{};
  }

 private:
  INLINE static Ints is_low() { return by_group(1, kLanes) < kLanes / 2; }

  QuantisedChunk x_;
  Floats both_{};
};

struct NoSharedEnds {
  NoSharedEnds(const Matrix&, const void*) {}
  INLINE Floats sum(const Matrix&, const uint8_t*, int, int) { return Floats{}; }
};

template <class Format, class Piece, int kMostTokens>
void stream_rows(const Matrix matrix, const Product product) {
  constexpr int kPieceBytes = Piece::kWeights / Format::kBlockWeights * Format::kBlockBytes;
  constexpr bool kMayEndInsidePiece = Format::kQuantised && kChunk > Format::kBlockWeights;
  constexpr bool kMayShareEnds = kMayEndInsidePiece && kMostTokens == 1;
  const int tokens = kMostTokens == 1 ? 1 : product.tokens;
  const int whole_pieces = matrix.columns / Piece::kWeights,
            rest = matrix.columns % Piece::kWeights;
  const bool shares_ends = kMayShareEnds && rest == kChunk / 2;
  const void* inputs[kMostTokens];
  for (int token = 0; token < tokens; ++token) inputs[token] = product.inputs[token];
  std::conditional_t<kMayShareEnds, SharedEnds<Format>, NoSharedEnds> ends(matrix, inputs[0]);
  const uint8_t* row = matrix.data + product.first_row * matrix.row_bytes;
  ReadAhead ahead(row, row + (product.rows + product.rows_ahead) * matrix.row_bytes);

  for (int i = 0; i < product.rows; ++i, row += matrix.row_bytes) {
    Floats sums[kMostTokens] = {};
    for (int piece = 0; piece < whole_pieces; ++piece) {
      ahead.advance_to(row + piece * kPieceBytes);
      Piece::template add<kMostTokens, kTuned>(matrix, row, piece, inputs, tokens, sums);
    }
    if (kMayEndInsidePiece && rest) {
      ahead.advance_to(row + whole_pieces * kPieceBytes);
      if (shares_ends) {
        sums[0] += ends.sum(matrix, row, i, product.rows);
      } else {
        Piece::template add<kMostTokens, false>(matrix, row, whole_pieces, inputs, tokens, sums);
      }
    }
    UNROLL for (int token = 0; token < kMostTokens; ++token) {
      if (token == tokens) break;
      product.out[token * product.stride + i] = sum_lanes(sums[token]);
    }
  }
}

}  // namespace windlass::WINDLASS_ISA
