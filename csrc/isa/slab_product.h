// Products with many tokens on SquareSums. Weights are the left factor, and are unpacked a slab at
// a time into the level-1 cache: one chunk of a few rows. half_operands.h and amx_bytes.h have the
// two kinds of operands.
#pragma once

#include "csrc/isa/quantise.h"
#include "csrc/isa/squares.h"

namespace windlass::WINDLASS_ISA {

constexpr int kSlabRows = SquareSums::kSide;
using SlabSums = Words[kSlabRows][2];  // for twice kLanes tokens

INLINE int groups_in(int columns, int chunk) {
  return min(kLanes, columns / kGroup - chunk * kLanes);
}
INLINE int squares_for(int tokens) { return (tokens + kLanes - 1) / kLanes; }

// Prefetches the same range of some rows, in several streams, evenly over a number of calls.
class Trickle {
 public:
  static constexpr int kStreams = 8;

  Trickle(const void* first, size_t stride, int rows, int bytes, int calls)
      : row_(reinterpret_cast<uintptr_t>(first)),
        stride_(stride),
        stream_gap_(rows / kStreams * stride),
        rows_left_(rows / kStreams),
        bytes_(bytes + 63),
        rate_(rows_left_ * (bytes_ / 64 + 1) * int64_t{kWhole} / calls + 1) {}

  INLINE void operator()() {
    if (rows_left_ == 0) return;
    for (credit_ += rate_; credit_ >= kWhole && rows_left_ > 0; credit_ -= kWhole) {
      UNROLL for (int stream = 0; stream < kStreams; ++stream) {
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

struct Slab {
  const Matrix& matrix;
  const uint8_t* first_row;
  int rows;  // those past it multiply whatever memory held, and their results are never read
  int chunk;
  bool opens_panel, closes_panel;
  const Words* packed;  // the chunk's runs
  int squares;          // of tokens
  SlabSums* sums;       // of earlier chunks, for this one to add to
  // Each is called for every row that is unpacked, or every step of the micro-kernel.
  Trickle &weights_ahead, &activations_ahead;
};

// Packed activations have, for each chunk and kLanes tokens, a run of Operands::kRunWords vectors
// with a token in each lane.
template <class Operands>
size_t packed_bytes(int tokens, int columns) {
  return sizeof(Words) * Operands::kRunWords * squares_for(tokens) * chunks_of(columns);
}

template <class Operands>
void pack(const float* const* rows, int first, int tokens, int columns, void* packed) {
  for (int token = first; token < min(first + kPackTokens, tokens); token += kLanes) {
    for (int chunk = 0; chunk < chunks_of(columns); ++chunk) {
      const float* x[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        x[lane] = rows[min(token + lane, tokens - 1) - first] + chunk * kChunk;
      }
      const size_t run = size_t(chunk) * squares_for(tokens) + token / kLanes;
      Operands::pack(x, groups_in(columns, chunk),
                     static_cast<Words*>(packed) + run * Operands::kRunWords);
    }
  }
}

template <class Operands>
constexpr Packing kPacking{packed_bytes<Operands>, pack<Operands>};

template <class Operands>
class SlabProduct {
 public:
  SlabProduct(const Matrix& matrix, const Product& product)
      : matrix_(matrix),
        product_(product),
        memory_(*static_cast<Memory*>(product.workspace)),
        packed_(static_cast<const Words*>(product.inputs[0])),
        chunks_(chunks_of(matrix.columns)),
        squares_(squares_for(product.tokens)),
        chunk_words_(squares_ * Operands::kRunWords),
        chunk_steps_((squares_ + 1) / 2 * Operands::kSteps),
        chunk_bytes_(kChunk / matrix.format->block_weights * matrix.format->block_bytes) {}

  // All rows go through one panel of chunks, whose activations stay in the level-2 cache.
  [[gnu::noinline]] void run(Operands operands) {
    SquareSums tiles;
    const int fitting = kPanelBytes / (sizeof(Words) * chunk_words_);
    const int panel = chunks_ <= 2 * fitting ? chunks_ : fitting;
    const int slabs = (product_.rows + kSlabRows - 1) / kSlabRows;
    for (int first = 0; first < chunks_; first += panel) {
      const int count = min(panel, chunks_ - first), next = (first + count) % chunks_;
      const int next_count = min(panel, chunks_ - next);
      const int share = next_count * chunk_words_ * sizeof(Words) / Trickle::kStreams;
      Trickle activations(packed_ + next * chunk_words_, share,
                          next == first ? 0 : Trickle::kStreams, share,
                          slabs * count * chunk_steps_);
      for (int row = 0; row < product_.rows; row += kSlabRows) {
        const bool more_rows = row + kSlabRows < product_.rows;
        Trickle weights = more_rows  ? upcoming(row + kSlabRows, first, count, count)
                          : next > 0 ? upcoming(0, next, next_count, count)
                                     : upcoming(product_.rows, 0, next_count, count);
        SlabSums* sums = memory_.sums[panel == chunks_ ? 0 : row / kSlabRows];
        for (int chunk = first; chunk < first + count; ++chunk) {
          operands.multiply({matrix_, row_at(row), min(kSlabRows, product_.rows - row), chunk,
                             chunk == first, chunk + 1 == first + count,
                             packed_ + chunk * chunk_words_, squares_, sums, weights, activations},
                            memory_.own, tiles);
        }
        if (next == 0) write_out(row, sums);
      }
    }
  }

 private:
  static constexpr size_t kPanelBytes = 512 << 10;
  struct Memory {
    typename Operands::Memory own;
    SlabSums sums[kMaxProductRows / kSlabRows][kMaxBlockTokens / SquareSums::kSide];
  };
  static_assert(sizeof(Memory) <= kWorkspaceBytes);

  const uint8_t* row_at(int row) const {
    return matrix_.data + (product_.first_row + row) * matrix_.row_bytes;
  }

  Trickle upcoming(int row, int first_chunk, int chunks, int chunks_meanwhile) const {
    const int rows = min(kSlabRows, product_.rows + product_.rows_ahead - row);
    const int bytes = min(chunks * chunk_bytes_, matrix_.row_bytes - first_chunk * chunk_bytes_);
    return Trickle(row_at(rows ? row : 0) + first_chunk * chunk_bytes_, matrix_.row_bytes, rows,
                   bytes, chunks_meanwhile * (kSlabRows + chunk_steps_));
  }

  void write_out(int row, const SlabSums* sums) const {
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
  Memory& memory_;
  const Words* packed_;
  int chunks_, squares_, chunk_words_, chunk_steps_, chunk_bytes_;
};

}  // namespace windlass::WINDLASS_ISA
