// The fused mixture of experts.
#include "csrc/ops/products.h"

namespace windlass {
namespace {

bool alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.rows == b.rows && a.columns == b.columns;
}

// The (token, expert) pairs of a step, sorted by expert. A pair's place in that order is its slot.
struct Slots {
  Table<int> place, token;  // the expert's in the bank, and the token's in the step
  Table<float> weight;

  Slots(Notes& notes, const ExpertBank& bank, Rows<const int32_t> experts, Input weights)
      : place(&notes), token(&notes), weight(&notes) {
    Table<uint64_t> order(&notes);
    order.reserve(size_t(experts.count) * experts.width);
    for (int row = 0, pair = 0; row < experts.count; ++row) {
      for (int choice = 0; choice < experts.width; ++choice, ++pair) {
        const int here = bank.place_of(experts[row][choice]);
        if (here >= 0) order.push_back(uint64_t(here) << 32 | pair);
      }
    }
    std::ranges::sort(order);
    place.resize(order.size());
    token.resize(order.size());
    weight.resize(order.size());
    for (size_t slot = 0; slot < order.size(); ++slot) {
      const int pair = static_cast<uint32_t>(order[slot]);
      place[slot] = static_cast<int>(order[slot] >> 32);
      token[slot] = pair / experts.width;
      weight[slot] = weights[token[slot]][pair % experts.width] * bank[place[slot]].scale;
    }
  }
};

// Calls visit(first, count) for runs of blocks with about `floats` of that width in all.
template <class Visit>
void each_wave(std::span<const TokenBlock> blocks, int width, int64_t floats, const Visit& visit) {
  for (int first = 0, end; first < std::ssize(blocks); first = end) {
    for (end = first + 1; end < std::ssize(blocks); ++end) {
      if (int64_t{blocks[end].first - blocks[first].first} * width >= floats) break;
    }
    visit(first, end - first);
  }
}

int slots_of(std::span<const TokenBlock> blocks) {
  return blocks.back().first + blocks.back().count - blocks.front().first;
}

struct Mixture {
  // Inputs and products wait in memory between stages, so only a wave of them is made at a time.
  static constexpr int64_t kInputFloats = 1 << 23, kProductFloats = 1 << 20;

  Processor& cpu;
  Input x;
  const Slots& slots;
  float scale;
  Output out;

  // Blocks of slots, and each one's expert.
  void run(std::span<const TokenBlock> blocks, const Expert* const* experts) const {
    const int start = blocks[0].first, count = slots_of(blocks), width = experts[0]->gate.rows;
    const Output inner{cpu.intermediate.take<float>(size_t(count) * width), count, width};
    Table<TokenBlock> inner_blocks(&cpu.notes);
    Table<Pass> gates(&cpu.notes), downs(&cpu.notes);
    inner_blocks.reserve(blocks.size());
    gates.reserve(blocks.size());
    downs.reserve(blocks.size());
    for (int block = 0; block < std::ssize(blocks); ++block) {
      inner_blocks.push_back(
          {blocks[block].first - start, blocks[block].count, nullptr, blocks[block].of_large_step});
      gates.push_back({&experts[block]->gate, block});
      downs.push_back({&experts[block]->down, block});
    }
    const Matrix readers[] = {experts[0]->gate, experts[0]->up};
    const Activations inputs(cpu, cpu.inputs, x, blocks, readers);
    const EachPiece gating(cpu, inputs, gates, [&](const Piece& piece) {
      const Expert& expert = *experts[piece.block];
      const TokenBlock& rows = inner_blocks[piece.block];
      multiply_gated(cpu, inputs, expert, piece, inner.rows(rows.first, rows.count));
    });
    const Activations gated(cpu, cpu.inner_inputs, inner, inner_blocks, {&experts[0]->down, 1});

    each_wave(blocks, out.width, kProductFloats, [&](int first, int size) {
      const auto passes = std::span(downs).subspan(first, size);
      if (first > 0) return add_down_products(gated, blocks, experts, passes);
      add_down_products(gated, blocks, experts, passes, inputs.stage(), gating.stage(),
                        gated.stage());
    });
  }

  template <class... Earlier>
  void add_down_products(const Activations& gated, std::span<const TokenBlock> blocks,
                         const Expert* const* experts, std::span<const Pass> passes,
                         const Earlier&... earlier) const {
    const auto wave = blocks.subspan(passes[0].block, passes.size());
    const int start = wave[0].first, count = slots_of(wave);
    if (wave.size() == 1) {
      const EachPiece adding(cpu, gated, passes, [&](const Piece& piece) {
        const Output products = gated.multiply(*passes[0].matrix, piece);
        add_bias(cpu, experts[piece.block]->down_bias, piece, products);
        add(products, start, piece.first_row);
      });
      return cpu.run({earlier..., adding.stage()});
    }
    // The extra line keeps rows from sharing cache sets.
    const int stride = round_up(out.width, kMaxTileRows) + 16;
    const Output products{cpu.products.take<float>(size_t(count) * stride), count, out.width,
                          stride};
    const EachPiece multiplying(cpu, gated, passes, [&](const Piece& piece) {
      const TokenBlock& block = wave[piece.pass];
      const Output part =
          products.rows(block.first - start, block.count).columns(piece.first_row, piece.rows);
      gated.multiply_into(*passes[piece.pass].matrix, piece, part);
      add_bias(cpu, experts[piece.block]->down_bias, piece, part);
    });
    // A task owns some columns of the output and adds every expert to them, in a fixed order.
    const int step = round_up(divide_up(out.width, cpu.pool.threads()), 64);
    const auto adding = [&](Claim claim) {
      const int column = claim.task * step;
      add(products.columns(column, std::min(step, out.width - column)), start, column);
    };
    cpu.run({earlier..., multiplying.stage(), Stage(divide_up(out.width, step), adding)});
  }

  void add(Input products, int first_slot, int column) const {
    for (int i = 0, slot = first_slot; i < products.count; ++i, ++slot) {
      // A token's row is seldom next to the last one's, or in the cache.
      const int upcoming = std::min(i + 2, products.count - 1);
      for (int at = 0; at < products.width; at += 16) {
        __builtin_prefetch(out[slots.token[first_slot + upcoming]] + column + at);
        __builtin_prefetch(products[upcoming] + at);
      }
      cpu.kernels.scale_into(products[i], scale * slots.weight[slot], true, products.width,
                             out[slots.token[slot]] + column);
    }
  }
};

}  // namespace

ExpertBank::ExpertBank(int layer_size, std::span<const int> ids, std::vector<Expert> experts)
    : experts_(std::move(experts)), places_(layer_size, -1) {
  require(ids.size() == experts_.size(), "each expert needs an id");
  for (int place = 0; place < size(); ++place) {
    const Expert &first = experts_[0], &expert = experts_[place];
    require(alike(expert.gate, first.gate) && alike(expert.up, first.up) &&
                alike(expert.down, first.down),
            "a bank's experts must have the same shapes and formats");
    const auto fits = [](Vector bias, const Matrix& matrix) {
      return bias.empty() || std::ssize(bias) == matrix.rows;
    };
    require(fits(expert.gate_bias, expert.gate) && fits(expert.up_bias, expert.up) &&
                fits(expert.down_bias, expert.down),
            "an expert's biases must match its matrices");
    places_.at(ids[place]) = place;
  }
}

int ExpertBank::place_of(int id) const {
  require(id >= -1 && id < std::ssize(places_), "a token is routed to no known expert");
  return id < 0 ? -1 : places_[id];
}

void mix_experts(Processor& cpu, Input x, const ExpertBank& bank, Rows<const int32_t> experts,
                 Input weights, float scale, Output out) {
  if (bank.size() == 0) return;
  const Expert& shape = bank[0];
  require(experts.count == x.count && weights.is(x.count, experts.width) &&
              out.is(x.count, shape.down.rows),
          "a mixture's routing and outputs must match its tokens and weights");
  require(shape.up.rows == shape.gate.rows, "an expert's gate and up must have the same shape");
  const Slots slots(cpu.notes, bank, experts, weights);
  Table<TokenBlock> blocks(&cpu.notes);
  Table<const Expert*> of_block(&cpu.notes);
  blocks.reserve(std::min<size_t>(slots.place.size(), bank.size()));
  of_block.reserve(blocks.capacity());
  for (int start = 0, end; start < std::ssize(slots.place); start = end) {
    end = static_cast<int>(std::ranges::upper_bound(slots.place, slots.place[start]) -
                           slots.place.begin());
    add_token_blocks(cpu, shape.gate,
                     {start, end - start, slots.token.data(), x.count > kSmallStep}, blocks);
    of_block.resize(blocks.size(), &bank[slots.place[start]]);
  }
  const Mixture mixture{cpu, x, slots, scale, out};
  each_wave(blocks, x.width, Mixture::kInputFloats, [&](int first, int count) {
    mixture.run(std::span(blocks).subspan(first, count), &of_block[first]);
  });
}

}  // namespace windlass
