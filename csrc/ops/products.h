// What the dense and the expert products share: their inputs, and how they are cut into tasks.
#pragma once

#include "csrc/ops/ops.h"

namespace windlass {

// Tokens that go through a matrix together: rows `first` onwards of the activations, or else the
// rows that `gather` names from its entry `first` onwards.
struct TokenBlock {
  int first;
  int count;
  const int* gather = nullptr;
  bool of_large_step = false;

  // Tiles round otherwise than streamed rows. So small steps always stream, if need be in two
  // passes: a token's result is then the same with a draft or other replies beside it.
  bool streams() const { return count <= (of_large_step ? kMaxStreamTokens : kSmallStep); }
};

// Cuts tokens into even blocks that suit the matrix's kernel.
void add_token_blocks(const Processor&, const Matrix&, TokenBlock, Table<TokenBlock>& out);

// Rows of a matrix that one block of tokens goes through.
struct Pass {
  const Matrix* matrix;
  int block;
  int first_row = 0;
  int rows = matrix->rows;
};

// One task's rows of a pass.
struct Piece {
  int pass, block;
  int first_row, rows, rows_ahead;
  int thread;
};

// Blocks of activations, in the forms that some matrices take. Its stage makes them.
class Activations {
 public:
  Activations(Processor&, Scratch&, Input x, std::span<const TokenBlock>,
              std::span<const Matrix> readers);

  Stage stage() const { return Stage(static_cast<int>(tasks_.size()), *this); }
  void operator()(Claim) const;

  // `out` has room for a whole number of tiles.
  void multiply_into(const Matrix&, const Piece&, Output out) const;
  // The same into one of the thread's two blocks of results.
  Output multiply(const Matrix&, const Piece&, int which = 0) const;

  const std::span<const TokenBlock> blocks;

 private:
  // A block's activations as int8 levels, or else packed.
  struct Form {
    const Packing* packing;
    size_t offset;
  };
  struct Task {
    int block, form;
    int first, count;
  };

  // Null if the block has no such form yet.
  const Form* find_form(int block, const Packing*) const;
  const Packing* packing_for(const Matrix&, int block) const;
  const float* row(const TokenBlock&, int token) const;

  Processor& cpu_;
  Input x_;
  size_t level_bytes_;
  Table<Task> tasks_;
  Table<Form> forms_;
  Table<int> first_forms_;  // each block's
  std::byte* memory_;
};

// Cuts passes into pieces. Each team of the pool gets its own slice of every matrix, which is where
// place_pages puts it. A thread's pieces are adjacent, so its prefetching runs on into the next.
class Pieces {
 public:
  Pieces(Processor&, std::span<const TokenBlock>, std::span<const Pass>);

  int count() const { return team_starts_.back(); }
  std::span<const int> team_starts() const { return team_starts_; }
  Piece operator[](Claim) const;
  Bytes reads(Claim) const;

 private:
  struct Run {
    int first_task, pass;
    int origin;  // of its steps
    int first_row, end_row, step;
  };
  std::span<const Pass> passes_;
  Table<Run> runs_;
  Table<int> team_starts_;
};

// The stage that calls work(piece) for each piece.
template <class Work>
struct EachPiece {
  EachPiece(Processor& cpu, const Activations& x, std::span<const Pass> passes, Work work)
      : pieces(cpu, x.blocks, passes), work(work) {}

  Stage stage() const {
    Stage result(pieces.count(), *this);
    result.team_starts = pieces.team_starts();
    return result;
  }
  void operator()(Claim claim) const { work(pieces[claim]); }
  Bytes reads(Claim claim) const { return pieces.reads(claim); }

  Pieces pieces;
  Work work;
};

// One thread's product with a matrix of floats, into its first block of results. With `packed`,
// which has room for `x`, it runs the kernel that rounds.
Output multiply_alone(const Processor&, const Matrix&, Input x, void* packed, int thread);

// Writes the piece's columns of the gated values, to a row of `out` for each token.
void multiply_gated(const Processor&, const Activations&, const GatedPair&, const Piece&,
                    Output out);

// Adds the piece's part of a bias, if there is one, to each row of its products.
void add_bias(const Processor&, Vector bias, const Piece&, Output products);

}  // namespace windlass
