// The fused mixture of experts.
#include <numeric>

#include "csrc/ops/products.h"

namespace windlass {
namespace {

bool alike(const Matrix& a, const Matrix& b) {
  return a.format == b.format && a.rows == b.rows && a.columns == b.columns;
}

// The (token, expert) pairs of a step, sorted by expert. A pair's place in that order is its slot.
struct Slots {
  std::vector<int> expert_starts, token;
  std::vector<float> weight;

  Slots(const ExpertBank& bank, Rows<const int32_t> experts, Input weights)
      : expert_starts(bank.size() + 1) {
    for (int row = 0; row < experts.count; ++row) {
      for (const int expert : std::span(experts[row], experts.width)) {
        if (const int place = bank.place_of(expert); place >= 0) ++expert_starts[place];
      }
    }
    std::partial_sum(expert_starts.begin(), expert_starts.end(), expert_starts.begin());
    token.resize(expert_starts.back());
    weight.resize(expert_starts.back());
    for (int row = experts.count; row-- > 0;) {
      for (int choice = experts.width; choice-- > 0;) {
        const int place = bank.place_of(experts[row][choice]);
        if (place < 0) continue;
        const int slot = --expert_starts[place];
        token[slot] = row;
        weight[slot] = weights[row][choice];
      }
    }
  }
};

// Down products wait in memory until they are added up, so only a wave of them is made at a time.
size_t blocks_in_wave(std::span<const ExpertBlock> blocks, int width) {
  constexpr int64_t kWaveFloats = 1 << 20;
  size_t count = 1;
  while (count < blocks.size() &&
         int64_t{blocks[count].tokens.first - blocks[0].tokens.first} * width < kWaveFloats) {
    ++count;
  }
  return count;
}

void add_down_products(Processor& cpu, const Activations& gated, std::span<const ExpertBlock> wave,
                       const Slots& slots, float scale, Output out) {
  const int start = wave.front().tokens.first;
  const int count = wave.back().tokens.first + wave.back().tokens.count - start;
  // The extra line keeps rows from sharing cache sets.
  const int stride = round_up(out.width, kMaxTileRows) + 16;
  const Output products{cpu.products.take<float>(size_t(count) * stride), count, stride};
  each_piece(cpu, wave, out.width, [&](ExpertBlock block, int first, int rows, int) {
    const TokenBlock tokens{block.tokens.first, block.tokens.count};
    multiply_into(block.expert->down, first, rows, gated, tokens,
                  {products[tokens.first - start] + first, tokens.count, stride});
  });

  // A task owns some columns of the output and adds every expert to them, in a fixed order.
  const int step = round_up(divide_up(out.width, cpu.pool.threads()), 128);
  cpu.pool.run(divide_up(out.width, step), [&](int task, int) {
    const int first = task * step, columns = std::min(step, out.width - first);
    for (int slot = start; slot < start + count; ++slot) {
      cpu.kernels.scale_into(products[slot - start] + first, scale * slots.weight[slot], true,
                             columns, out[slots.token[slot]] + first);
    }
  });
}

}  // namespace

ExpertBank::ExpertBank(int layer_size, std::span<const int> ids, std::vector<Expert> experts)
    : experts_(std::move(experts)), places_(layer_size, -1) {
  require(ids.size() == experts_.size(), "each expert needs an id");
  for (int place = 0; place < size(); ++place) {
    const Expert &first = experts_[0], &expert = experts_[place];
    require(alike(expert.gate, first.gate) && alike(expert.up, first.up) &&
                alike(expert.down, first.down),
            "a bank's experts must have the same shapes and formats");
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
  const Slots slots(bank, experts, weights);
  std::vector<ExpertBlock> blocks;
  for (int e = 0; e < bank.size(); ++e) {
    const int start = slots.expert_starts[e];
    each_token_block(start, slots.expert_starts[e + 1] - start, x.width, [&](int first, int count) {
      blocks.push_back({&bank[e], {first, count, slots.token.data()}});
    });
  }
  const int slot_count = slots.expert_starts.back(), inner = shape.gate.rows;
  const Output gated{cpu.intermediate.take<float>(size_t(slot_count) * inner), slot_count, inner};
  multiply_gated(cpu, x, blocks, gated);

  const Activations inputs(cpu, gated, {&shape.down, 1});
  for (std::span<const ExpertBlock> left = blocks; !left.empty();) {
    const auto wave = left.first(blocks_in_wave(left, out.width));
    add_down_products(cpu, inputs, wave, slots, scale, out);
    left = left.subspan(wave.size());
  }
}

}  // namespace windlass
