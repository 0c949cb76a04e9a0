// Scoring a sequence's index keys for each token, and keeping the best.
#include <array>
#include <bit>

#include "csrc/ops/indexer.h"
#include "csrc/ops/products.h"

namespace windlass {
namespace {

// Scores are kept for a wave of tokens at a time. A task takes a stretch of keys and some heads.
constexpr int kWaveTokens = 32, kStretch = 256, kMostHeads = 192;

// Integers in the order of the floats. Both zeros are one, and a NaN has a place too.
uint32_t rank_of(float score) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.0f);
  return bits ^ (bits >> 31 ? ~0u : 1u << 31);
}

// The numbers of the highest ranks, in ascending order. Of equals, the first are kept.
void keep_highest(std::span<const uint32_t> ranks, std::span<int32_t> out) {
  // The lowest rank that is kept, a digit at a time, and how many of its equals are.
  constexpr int kBits = 11;
  uint32_t least = 0, known = 0;
  size_t equals = out.size();
  for (const int shift : {32 - kBits, 32 - 2 * kBits, 0}) {
    std::array<uint32_t, 1 << kBits> counts{};
    for (const uint32_t rank : ranks) {
      if ((rank & known) == least) ++counts[(rank & ~known) >> shift];
    }
    uint32_t digit = counts.size() - 1;
    for (; counts[digit] < equals; --digit) equals -= counts[digit];
    least |= digit << shift;
    known = ~0u << shift;
  }
  auto next = out.begin();
  for (size_t number = 0; next != out.end(); ++number) {
    const bool takes_equal = ranks[number] == least && equals > 0;
    equals -= takes_equal;
    *next = static_cast<int32_t>(number);
    next += takes_equal || ranks[number] > least;
  }
}

struct SelectionStep {
  Processor& cpu;
  Output queries;
  Input weights;
  Vector query_norm;
  const Pooling& pooling;
  const PooledPages& keys;
  Rows<int32_t> out;
  const int size = pooling.size, heads = queries.width / size;

  void prepare_queries(int token) const {
    for (float* at = queries[token]; at < queries[token] + queries.width; at += size) {
      if (!query_norm.empty()) cpu.kernels.rms_norm(at, query_norm.data(), pooling.eps, size, at);
      cpu.kernels.rotate(at + pooling.first_turned, keys.batch.rotation[token], pooling.turned / 2,
                         pooling.interleaved);
    }
  }

  // A stretch of keys is a matrix, and the heads of a few tokens are its inputs.
  void score(Span tokens, int first_key, Rows<uint32_t> ranks, int thread) const {
    const int count = std::min(kStretch, keys.count(tokens.first + tokens.count - 1) - first_key);
    if (count <= 0) return;
    Half* stretch = reinterpret_cast<Half*>(cpu.block(thread, 1));
    for (int i = 0; i < count; ++i) {
      std::copy_n(keys.key(tokens.first, first_key + i), size, stretch + i * size);
    }
    Matrix matrix = cpu.matrix("F16", reinterpret_cast<const uint8_t*>(stretch),
                               sizeof(Half) * count * size, count, size, nullptr, 0);
    matrix.may_round = true;
    const Input rows{queries[tokens.first], tokens.count * heads, size};
    const bool packs = cpu.packs(matrix, queries.count);
    const Output products =
        multiply_alone(cpu, matrix, rows, packs ? stretch + kStretch * size : nullptr, thread);
    for (int i = 0; i < tokens.count; ++i) {
      float scores[kStretch] = {};
      for (int head = 0; head < heads; ++head) {
        const float weight =
            weights.width ? weights[tokens.first + i][weights.width - heads + head] : 1;
        const float* product = products[i * heads + head];
        for (int key = 0; key < count; ++key) scores[key] += weight * std::max(product[key], 0.0f);
      }
      std::transform(scores, scores + count, ranks[i] + first_key, rank_of);
    }
  }

  void select(Span wave) const {
    const int most = keys.count(wave.first + wave.count - 1), stretches = divide_up(most, kStretch);
    const Rows<uint32_t> ranks{cpu.intermediate.take<uint32_t>(size_t(wave.count) * most),
                               wave.count, most};
    // In a small step, a token's scores must not depend on which others are there.
    const int each = queries.count <= kSmallStep ? 1 : kMostHeads / heads;
    const auto preparing = [&](Claim claim) { prepare_queries(wave.first + claim.task); };
    const auto scoring = [&](Claim claim) {
      const int first = claim.task / stretches * each, count = std::min(each, wave.count - first);
      score({wave.first + first, count}, claim.task % stretches * kStretch,
            ranks.rows(first, count), claim.thread);
    };
    const auto keeping = [&](Claim claim) {
      const int token = wave.first + claim.task;
      keep_highest({ranks[claim.task], size_t(keys.count(token))}, {out[token], size_t(out.width)});
    };
    cpu.pool.run({Stage(wave.count, preparing),
                  Stage(divide_up(wave.count, each) * stretches, scoring),
                  Stage(wave.count, keeping)});
  }
};

}  // namespace

void select_keys(Processor& cpu, Output queries, Input weights, Vector query_norm,
                 const Pooling& pooling, Rows<Half> pages, const Batch& batch, Rows<int32_t> out) {
  const PooledPages keys(pooling, pages, batch);
  const SelectionStep step{cpu, queries, weights, query_norm, pooling, keys, out};
  require(step.heads > 0 && step.heads <= 128 && step.size <= 256 && queries.width % step.size == 0,
          "an indexer has up to 128 heads, with a size of up to 256");
  require(out.count == queries.count && out.width > 0 &&
              (!weights.width || (weights.count == out.count && weights.width >= step.heads)) &&
              (query_norm.empty() || std::ssize(query_norm) == step.size),
          "an indexer's buffers must match its heads");
  for (const Span span : spans_of(batch, queries.count, pages.count)) {
    int first = span.first;
    const int stop = first + span.count;
    while (first < stop && keys.count(first) <= out.width) ++first;
    for (; first < stop; first += kWaveTokens) {
      step.select({first, std::min(kWaveTokens, stop - first)});
    }
  }
}

}  // namespace windlass
