// Products with many tokens on AMX. Weights of any format become bfloat16, a slab at a time in the
// level-1 cache, so that no scale interrupts the sums. They are the left factor, and stay in rows.
//
// A chunk's columns may be summed in any order. Quantised weights keep the one that their decoders
// give, each group's first pair and then each group's second, and activations are packed to match.
#pragma once

#include "csrc/isa/amx.h"
#include "csrc/isa/formats/floats.h"
#include "csrc/isa/quantise.h"

namespace windlass::WINDLASS_ISA {

constexpr int kGroupPairs = kGroup / 2;  // also the steps of the micro-kernel in a whole chunk
constexpr int kSlabRows = SquareSums::kSide;
// The extra vector keeps rows from sharing cache sets, and takes what a short chunk's stores spill.
constexpr int kSlabStride = kGroupPairs + 1;

INLINE int groups_in(int columns, int chunk) {
  return min(kLanes, columns / kGroup - chunk * kLanes);
}
INLINE int squares_for(int tokens) { return (tokens + kLanes - 1) / kLanes; }

// Packed activations are Square[chunk][kLanes tokens][step], with a token in each lane.
inline size_t packed_bytes(int tokens, int columns) {
  return sizeof(Square) * kGroupPairs * squares_for(tokens) * chunks_of(columns);
}

inline void pack(const float* const* rows, int first, int tokens, int columns, bool quantised,
                 void* packed) {
  for (int token = first; token < min(first + kAmxPackTokens, tokens); token += kLanes) {
    for (int chunk = 0; chunk < chunks_of(columns); ++chunk) {
      const size_t run = size_t(chunk) * squares_for(tokens) + token / kLanes;
      Words* out = static_cast<Words*>(packed) + run * kGroupPairs * kLanes;
      const int groups = groups_in(columns, chunk);
      for (int pair = 0; pair < groups * kGroupPairs; pair += kLanes) {
        Words pairs[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const float* x = rows[min(token + lane, tokens - 1) - first] + chunk * kChunk + 2 * pair;
          pairs[lane] = narrow(load<Floats>(x), load<Floats>(x + kLanes));
        }
        Words* to = out + (quantised ? pair % kGroupPairs * groups + pair / kGroupPairs : pair);
        transpose_square([&](int lane) INLINED { return pairs + lane; },
                         [&](int i, Words column)
                             INLINED { to[i * (quantised ? groups : 1)] = column; });
      }
    }
  }
}

// Prefetches the same range of some rows, in four streams, evenly over a number of calls.
class Trickle {
 public:
  Trickle(const void* first, size_t stride, int rows, int bytes, int calls)
      : row_(reinterpret_cast<uintptr_t>(first)),
        stride_(stride),
        stream_gap_(rows / 4 * stride),
        rows_left_(rows / 4),
        bytes_(bytes + 63),
        rate_(rows_left_ * (bytes_ / 64 + 1) * int64_t{kWhole} / calls + 1) {}

  INLINE void operator()() {
    if (rows_left_ == 0) return;
    for (credit_ += rate_; credit_ >= kWhole && rows_left_ > 0; credit_ -= kWhole) {
      UNROLL for (int stream = 0; stream < 4; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(row_ + stream * stream_gap_ + at_), 0, 2);
      }
      if ((at_ += 64) < bytes_) continue;
      at_ = 0;
      row_ += stride_;
      --rows_left_;
    }
  }

 private:
  static constexpr int kWhole = 256;
  uintptr_t row_;
  size_t stride_, stream_gap_;
  int rows_left_, bytes_, rate_, at_ = 0, credit_ = 0;
};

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

// One chunk of `count` rows.
template <class Format>
void unpack_slab(const Matrix& matrix, const uint8_t* row, int count, int chunk, Words* out,
                 Trickle& shared) {
  Trickle upcoming = shared;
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
  shared = upcoming;
}

class AmxProduct {
 public:
  using Unpack = void (*)(const Matrix&, const uint8_t*, int, int, Words*, Trickle&);

  AmxProduct(const Matrix& matrix, const Product& product, Unpack unpack)
      : matrix_(matrix),
        product_(product),
        unpack_(unpack),
        memory_(*static_cast<Memory*>(product.workspace)),
        packed_(static_cast<const Square*>(product.inputs[0])),
        chunks_(chunks_of(matrix.columns)),
        squares_(squares_for(product.tokens)),
        chunk_squares_(squares_ * kGroupPairs),
        chunk_bytes_(kChunk / matrix.format->block_weights * matrix.format->block_bytes) {}

  // All rows go through one panel of chunks, whose activations stay in the level-2 cache.
  void run() {
    const int fitting = kPanelBytes / (sizeof(Square) * chunk_squares_);
    const int panel = chunks_ <= 2 * fitting ? chunks_ : fitting;
    const int slabs = (product_.rows + kSlabRows - 1) / kSlabRows;
    for (int first = 0; first < chunks_; first += panel) {
      const int count = min(panel, chunks_ - first), next = (first + count) % chunks_;
      const int next_count = min(panel, chunks_ - next);
      const int quarter = next_count * chunk_squares_ * sizeof(Square) / 4;
      Trickle activations(packed_ + next * chunk_squares_, quarter, next == first ? 0 : 4, quarter,
                          slabs * count * (squares_ + 1) / 2 * kGroupPairs);
      for (int row = 0; row < product_.rows; row += kSlabRows) {
        const bool more_rows = row + kSlabRows < product_.rows;
        const Trickle weights = more_rows  ? upcoming(row + kSlabRows, first, count, count)
                                : next > 0 ? upcoming(0, next, next_count, count)
                                           : upcoming(product_.rows, 0, next_count, count);
        Sums* sums = memory_.sums[panel == chunks_ ? 0 : row / kSlabRows];
        multiply(row, first, first + count, sums, weights, activations);
        if (next == 0) write_out(row, sums);
      }
    }
  }

 private:
  static constexpr size_t kPanelBytes = 512 << 10;
  using Sums = Words[kSlabRows][2];
  struct Memory {
    Words slab[kSlabRows][kSlabStride];
    Sums sums[kMaxProductRows / kSlabRows][kMaxBlockTokens / SquareSums::kSide];
  };
  static_assert(sizeof(Memory) <= kWorkspaceBytes);

  const uint8_t* row_at(int row) const {
    return matrix_.data + (product_.first_row + row) * matrix_.row_bytes;
  }

  Trickle upcoming(int row, int first_chunk, int chunks, int chunks_meanwhile) const {
    const int rows = min(kSlabRows, product_.rows + product_.rows_ahead - row);
    const int bytes = min(chunks * chunk_bytes_, matrix_.row_bytes - first_chunk * chunk_bytes_);
    return Trickle(row_at(rows ? row : 0) + first_chunk * chunk_bytes_, matrix_.row_bytes, rows,
                   bytes, chunks_meanwhile * (kSlabRows + (squares_ + 1) / 2 * kGroupPairs));
  }

  // Rows past the end multiply whatever the slab held, and their results are never read.
  INLINE void multiply(int row, int first_chunk, int end_chunk, Sums* sums, Trickle weights,
                       Trickle& activations) {
    const bool stay_in_tiles = squares_ <= 2;
    for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
      unpack_(matrix_, row_at(row), min(kSlabRows, product_.rows - row), chunk, memory_.slab[0],
              weights);
      const int steps = groups_in(matrix_.columns, chunk) * kGroupPairs / kLanes;
      for (int square = 0; square < squares_; square += 2) {
        if (!stay_in_tiles || chunk == first_chunk) {
          tiles_.begin(chunk ? sums[square / 2] : nullptr, 2 * sizeof(Words),
                       square + 1 < squares_);
        }
        tiles_.add(memory_.slab[0], kSlabStride,
                   packed_ + chunk * chunk_squares_ + square * kGroupPairs, kGroupPairs, steps,
                   [&]() INLINED { weights(), activations(); });
        if (!stay_in_tiles || chunk + 1 == end_chunk)
          tiles_.end(sums[square / 2], 2 * sizeof(Words));
      }
    }
  }

  void write_out(int row, const Sums* sums) const {
    for (int square = 0; square < squares_; ++square) {
      const int tokens = product_.tokens - square * kLanes;
      for (int first = 0; first < kSlabRows; first += kLanes) {
        float* out = product_.out + square * kLanes * product_.stride + row + first;
        transpose_square([&](int lane)
                             INLINED { return &sums[square / 2][first + lane][square % 2]; },
                         [&](int token, Words results) INLINED {
                           if (token < tokens) store(out + token * product_.stride, results);
                         });
      }
    }
  }

  const Matrix matrix_;
  const Product product_;
  Unpack unpack_;
  Memory& memory_;
  const Square* packed_;
  int chunks_, squares_, chunk_squares_, chunk_bytes_;
  SquareSums tiles_;
};

[[gnu::noinline]] inline void run_amx_product(const Matrix& matrix, const Product& product,
                                              AmxProduct::Unpack unpack) {
  AmxProduct(matrix, product, unpack).run();
}

template <class Format>
void multiply_amx(const Matrix& matrix, const Product& product) {
  run_amx_product(matrix, product, unpack_slab<Format>);
}

}  // namespace windlass::WINDLASS_ISA
