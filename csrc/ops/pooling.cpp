// One cached key for each group of tokens. engine/kernels/ops.py has the terms.
#include <cmath>
#include <numeric>

#include "csrc/convert/half.h"
#include "csrc/ops/indexer.h"

namespace windlass {
namespace {

// A slot has a row of [inputs | rotation] for each of the last members() - 1 tokens, oldest first.
struct PoolingStep {
  Processor& cpu;
  Input projected;
  const Pooling& pooling;
  const PooledPages& pages;
  Output states;
  const Batch& batch;
  const int size = pooling.size, kept_rows = pooling.members() - 1;
  const int kept_width = pooling.inputs() + pooling.turned;

  // A row before the pass's first comes from its state.
  const float* kept(const StatePass& pass, int row) const {
    return states[pass.source] + (row - pass.first + kept_rows) * kept_width;
  }
  const float* inputs(const StatePass& pass, int row) const {
    return row >= pass.first ? projected[row] : kept(pass, row);
  }
  const float* rotation(const StatePass& pass, int row) const {
    return row >= pass.first ? batch.rotation[row] : kept(pass, row) + pooling.inputs();
  }

  // How many of the tokens before this index belong to keys that are still to come.
  int pending(int index) const {
    return std::min(index, index % pooling.group + pooling.overlaps * pooling.group);
  }

  void layer_norm(float* x) const {
    const float mean = std::accumulate(x, x + size, 0.0f) / size;
    for (int i = 0; i < size; ++i) x[i] -= mean;
    cpu.kernels.rms_norm(x, pooling.norm.data(), pooling.eps, size, x);
    cpu.kernels.scale_into(pooling.norm_bias.data(), 1, true, size, x);
  }

  // The key of the group that ends with this token.
  void pool(const StatePass& pass, int token) const {
    const int group = pooling.group, members = pending(batch.index[token]) + 1;
    float key[kMaxPooledSize] = {}, totals[kMaxPooledSize] = {}, peaks[kMaxPooledSize];
    std::fill_n(peaks, size, -INFINITY);
    for (int back = members - 1; back >= 0; --back) {
      const int column = pooling.overlaps && back < group ? size : 0;
      const float* row = inputs(pass, token - back) + column;
      float value[kMaxPooledSize];
      std::copy_n(row, size, value);
      if (!pooling.norm_bias.empty()) layer_norm(value);
      if (pooling.gate_bias.empty()) {
        for (int i = 0; i < size; ++i) key[i] += value[i], totals[i] += 1;
        continue;
      }
      const float* bias =
          &pooling.gate_bias[(group - 1 - back % group) * pooling.values() + column];
      for (int i = 0; i < size; ++i) {
        const float gate = row[pooling.values() + i] + bias[i];
        const float fade = std::exp(-std::abs(gate - peaks[i]));
        const float old_share = gate > peaks[i] ? fade : 1, share = gate > peaks[i] ? 1 : fade;
        key[i] = key[i] * old_share + value[i] * share;
        totals[i] = totals[i] * old_share + share;
        peaks[i] = std::max(peaks[i], gate);
      }
    }
    for (int i = 0; i < size; ++i) key[i] /= totals[i];
    if (pooling.norm_bias.empty()) {
      cpu.kernels.rms_norm(key, pooling.norm.data(), pooling.eps, size, key);
    }
    cpu.kernels.rotate(key + pooling.first_turned, rotation(pass, token - group + 1),
                       pooling.turned / 2, pooling.interleaved);
    store_halves(key, size, pages.key(token, pages.count(token) - 1));
  }

  // Leaves in a slot what the rows from `stop` on will need.
  void keep(const StatePass& pass, int stop, int slot) const {
    for (int back = pending(batch.index[stop - 1] + 1); back > 0; --back) {
      float* out = states[slot] + (kept_rows - back) * kept_width;
      std::copy_n(inputs(pass, stop - back), pooling.inputs(), out);
      std::copy_n(rotation(pass, stop - back), pooling.turned, out + pooling.inputs());
    }
  }
};

}  // namespace

void store_halves(const float* x, int size, Half* out) {
  for (int i = 0; i < size; ++i) {
    convert::store_half(std::clamp(x[i], -65504.0f, 65504.0f), reinterpret_cast<uint8_t*>(out + i));
  }
}

std::vector<StatePass> read_passes_of(const Batch& batch, Rows<const int32_t> table, int slots) {
  std::vector<StatePass> passes = read_passes(table, static_cast<int>(batch.index.size()), slots);
  for (const StatePass& pass : passes) {
    for (int row = pass.first; row < pass.stop; ++row) {
      require(batch.index[row] - batch.index[pass.first] == row - pass.first &&
                  (pass.source >= 0 || batch.index[pass.first] == 0),
              "a pass must cover adjacent tokens, and have a source unless they start a sequence");
    }
  }
  return passes;
}

PooledPages::PooledPages(const Pooling& pooling, Rows<Half> pages, const Batch& batch)
    : size(pooling.size), group(pooling.group), pages(pages), batch(batch) {
  require(size > 0 && size % kGroup == 0 && size <= kMaxPooledSize && group > 0,
          "pooled keys need a size that is a multiple of 32 up to 512");
  require(pages.width == divide_up(kPageTokens, group) * size && std::ssize(pooling.norm) == size &&
              (pooling.norm_bias.empty() || std::ssize(pooling.norm_bias) == size) &&
              (pooling.gate_bias.empty() ||
               std::ssize(pooling.gate_bias) == group * pooling.values()) &&
              (!pooling.turned || pooling.turned == batch.rotation.width) &&
              pooling.first_turned >= 0 && pooling.first_turned + pooling.turned <= size,
          "pooled keys' pages, weights and rotation must match their size");
}

void pool_keys(Processor& cpu, Input projected, const Pooling& pooling, Rows<Half> pages,
               Output states, Rows<const int32_t> table, const Batch& batch) {
  const int tokens = projected.count;
  const PooledPages cache(pooling, pages, batch);
  spans_of(batch, tokens, pages.count);
  const PoolingStep step{cpu, projected, pooling, cache, states, batch};
  require(projected.width >= pooling.inputs() &&
              (!step.kept_rows || states.width == step.kept_rows * step.kept_width),
          "pooling's buffers must match its keys");
  const std::vector<StatePass> passes = step.kept_rows
                                            ? read_passes_of(batch, table, states.count)
                                            : std::vector{StatePass{0, tokens, -1, 0, 0, 0}};
  for (const StatePass& pass : passes) {
    cpu.each_row(pass.stop - pass.first, pooling.inputs(), [&](int i) {
      if ((batch.index[pass.first + i] + 1) % pooling.group == 0) step.pool(pass, pass.first + i);
    });
    if (!step.kept_rows) continue;
    step.keep(pass, pass.stop, pass.target);
    if (pass.cut > pass.first) step.keep(pass, pass.cut, pass.spare);
  }
}

}  // namespace windlass
