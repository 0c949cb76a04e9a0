// Products with dense weights.
#include "csrc/ops/products.h"

namespace windlass {

void linear(Processor& cpu, Input x, std::span<const Matrix> weights, Vector bias, float scale,
            bool accumulate, Output out) {
  Table<int> columns(1, 0, &cpu.notes);
  for (const Matrix& matrix : weights) columns.push_back(columns.back() + matrix.rows);
  require(!weights.empty() && out.is(x.count, columns.back()) &&
              (bias.empty() || std::ssize(bias) == out.width),
          "a product's outputs must match its weights");
  Table<TokenBlock> blocks(&cpu.notes);
  add_token_blocks(cpu, weights[0], {0, x.count}, blocks);
  Table<Pass> passes(&cpu.notes);
  for (int block = 0; block < std::ssize(blocks); ++block) {
    for (const Matrix& matrix : weights) passes.push_back({&matrix, block});
  }

  const Activations inputs(cpu, cpu.inputs, x, blocks, weights);
  const EachPiece products(cpu, inputs, passes, [&](const Piece& piece) {
    const size_t which = piece.pass % weights.size();
    const int column = columns[which] + piece.first_row, first = blocks[piece.block].first;
    const Output product = inputs.multiply(weights[which], piece);
    if (!bias.empty()) add_bias(cpu, bias.subspan(columns[which]), piece, product);
    for (int i = 0; i < product.count; ++i) {
      cpu.kernels.scale_into(product[i], scale, accumulate, piece.rows, out[first + i] + column);
    }
  });
  cpu.run({inputs.stage(), products.stage()});
}

void gated(Processor& cpu, Input x, const GatedPair& pair, Output out) {
  const Matrix &gate = pair.gate, &up = pair.up;
  require(out.is(x.count, gate.rows) && up.rows == gate.rows,
          "a gated product's outputs must match its weights");
  Table<TokenBlock> blocks(&cpu.notes);
  add_token_blocks(cpu, gate, {0, x.count}, blocks);
  Table<Pass> passes(&cpu.notes);
  for (int block = 0; block < std::ssize(blocks); ++block) passes.push_back({&gate, block});

  const Matrix readers[] = {gate, up};
  const Activations inputs(cpu, cpu.inputs, x, blocks, readers);
  const EachPiece products(cpu, inputs, passes, [&](const Piece& piece) {
    const TokenBlock& tokens = blocks[piece.block];
    multiply_gated(cpu, inputs, pair, piece, out.rows(tokens.first, tokens.count));
  });
  cpu.run({inputs.stage(), products.stage()});
}

void linear_by_head(Processor& cpu, Input x, const Matrix& weights, int heads, Output out) {
  const int tokens = x.count / heads, rows = weights.rows / heads;
  Table<int> gather(&cpu.notes);
  gather.reserve(x.count);
  for (int head = 0; head < heads; ++head) {
    for (int token = 0; token < tokens; ++token) gather.push_back(token * heads + head);
  }
  Table<TokenBlock> blocks(&cpu.notes);
  Table<Pass> passes(&cpu.notes);
  for (int head = 0; head < heads; ++head) {
    add_token_blocks(cpu, weights, {head * tokens, tokens, gather.data()}, blocks);
    while (passes.size() < blocks.size()) {
      passes.push_back({&weights, static_cast<int>(passes.size()), head * rows, rows});
    }
  }

  const Activations inputs(cpu, cpu.inputs, x, blocks, {&weights, 1});
  const EachPiece products(cpu, inputs, passes, [&](const Piece& piece) {
    const TokenBlock& block = blocks[piece.block];
    float* first = out[gather[block.first]] + piece.first_row % rows;
    inputs.multiply_into(weights, piece, {first, block.count, piece.rows, heads * out.stride});
  });
  cpu.run({inputs.stage(), products.stage()});
}

}  // namespace windlass
