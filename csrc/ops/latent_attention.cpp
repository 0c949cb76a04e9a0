// Attention in which all heads share one cached row a token. engine/kernels/ops.py has the terms.
#include <numeric>

#include "csrc/ops/products.h"
#include "csrc/ops/selected_rows.h"

namespace windlass {
namespace {

struct LatentStep {
  Processor& cpu;
  Input queries;
  const LatentHeads& heads;
  KvCache cache;
  const Batch& batch;
  Output out;
  const SelectedRows& selected;

  int query_size() const { return heads.plain + heads.rotated; }
  int length(Span span) const { return batch.index[span.first + span.count - 1] + 1; }

  // By one head's multiplications. Unpacking its weights costs as much as 64 tokens do.
  bool expands(Span span) const {
    const int64_t pairs = int64_t{span.count} * (length(span) - span.count / 2);
    const int64_t weights = heads.latent * (heads.plain + heads.value);
    return pairs * (query_size() + heads.value) + (length(span) + 64) * weights <
           pairs * (cache.key_size + cache.value_size) + span.count * weights;
  }
};

// Turns the queries of adjacent spans into latents, attends to the cache as it is, and turns the
// results into values.
void absorb(const LatentStep& step, std::span<const Span> spans) {
  const auto& [cpu, all_queries, heads, cache, batch, all_out, selected] = step;
  const int first = spans.front().first, tokens = spans.back().first + spans.back().count - first;
  const int rows = tokens * heads.queries, width = cache.key_size;
  const Input queries{all_queries[first], rows, step.query_size()};
  const Output absorbed{cpu.intermediate.take<float>(size_t(rows) * width), rows, width};
  const Output mixed{cpu.products.take<float>(size_t(rows) * heads.latent), rows, heads.latent};

  linear_by_head(cpu, queries.columns(0, heads.plain), heads.keys, heads.queries,
                 absorbed.columns(0, heads.latent));
  cpu.each_row(rows, heads.rotated, [&](int row) {
    std::copy_n(queries[row] + step.heads.plain, step.heads.rotated, absorbed[row] + mixed.width);
  });
  attend_spans(cpu, {absorbed.data, tokens, heads.queries * width}, heads.scale, cache, batch,
               spans, {mixed.data, tokens, heads.queries * heads.latent}, {}, &selected);
  linear_by_head(cpu, mixed, heads.values, heads.queries, {all_out[first], rows, heads.value});
}

// One thread makes one head's keys and values, a stretch of positions at a time, and attends to
// each stretch while it is in the cache.
class Expansion {
 public:
  static size_t floats_for(const LatentStep& step, Span span) {
    return Expansion(step, span, nullptr, 0).floats_;
  }

  Expansion(const LatentStep& step, Span span, float* memory, int thread)
      : step_(step), heads_(step.heads), kernels_(step.cpu.kernels), span_(span), thread_(thread) {
    const auto take = [&](int rows, int width) {
      const Output taken{memory ? memory + floats_ : nullptr, rows, width};
      floats_ += round_up(rows * width, 16);
      return taken;
    };
    const int page_halves = kPageTokens * (step.query_size() + heads_.value);
    weights_ = take(heads_.plain + heads_.value, heads_.latent);
    latents_ = take(kProductTokens, step.cache.key_size);
    matrix_ = step.cpu.matrix("F32", reinterpret_cast<const uint8_t*>(weights_.data),
                              sizeof(float) * weights_.count * weights_.width, weights_.count,
                              weights_.width, nullptr, 0);
    const Packing* packing = matrix_.format->packing;
    packed_ = take(1, kernels_.rounds ? packing->bytes(kProductTokens, heads_.latent) / 4 : 0).data;
    log2_weights_ = take(1, span.count).data;
    expanded_ = {reinterpret_cast<Half*>(take(kPages, page_halves / 2).data),
                 size_t(page_halves),
                 step.query_size(),
                 heads_.value,
                 false,
                 pages_};
    std::iota(pages_, pages_ + kPages, 0);
  }

  void run(int head) {
    unpack_weights(head);
    for (int begin = 0; begin < step_.length(span_); begin += kStretch) {
      const int count = std::min(kStretch, step_.length(span_) - begin);
      for (int at = 0; at < count; at += kProductTokens) {
        expand(begin + at, std::min(kProductTokens, count - at));
      }
      attend(head, begin, count);
    }
  }

 private:
  static constexpr int kPages = 16, kStretch = kPages * kPageTokens, kProductTokens = 192;

  // The head's keys, transposed, above its values.
  void unpack_weights(int head) const {
    const Matrix &keys = heads_.keys, &values = heads_.values;
    for (int first = 0; first < heads_.latent; first += 16) {
      float rows[16][kMaxHeadSize];
      for (int i = 0; i < 16; ++i) {
        keys.format->dequantise(keys, head * heads_.latent + first + i, rows[i]);
      }
      for (int column = 0; column < heads_.plain; ++column) {
        for (int i = 0; i < 16; ++i) weights_[column][first + i] = rows[i][column];
      }
    }
    for (int i = 0; i < heads_.value; ++i) {
      values.format->dequantise(values, head * heads_.value + i, weights_[heads_.plain + i]);
    }
    // To match quantised latents, of which there are far more than of these rows.
    for (int i = 0; step_.cache.value_bits < 16 && i < weights_.count; ++i) {
      kernels_.attention->hadamard(weights_[i], heads_.latent);
    }
  }

  void expand(int first_position, int count) const {
    const KvHead cached = step_.cache.head_for(step_.batch, span_.first, 0);
    for (int i = 0; i < count; ++i) {
      kernels_.attention->load_latent(cached, first_position + i, latents_[i]);
    }
    const Output products = multiply_alone(step_.cpu, matrix_, latents_.rows(0, count),
                                           kernels_.rounds ? packed_ : nullptr, thread_);
    for (int i = 0; i < count; ++i) {
      float key[kMaxHeadSize];
      std::copy_n(products[i], heads_.plain, key);
      std::copy_n(latents_[i] + heads_.latent, heads_.rotated, key + heads_.plain);
      kernels_.attention->store_kv(expanded_, (first_position + i) % kStretch, key,
                                   products[i] + heads_.plain);
    }
  }

  void attend(int head, int begin, int count) const {
    const int start = step_.batch.index[span_.first];
    const int unseeing = std::max(0, begin - start);
    const int step = rows_per_attention_task(step_.cpu, span_.count);
    AttentionTask task;
    task.kv = expanded_;
    task.begin = 0;
    task.scale = heads_.scale;
    task.resumes = begin > 0;
    for (int first = unseeing; first < span_.count; first += step) {
      task.rows = std::min(step, span_.count - first);
      for (int i = 0; i < task.rows; ++i) {
        const int token = span_.first + first + i;
        task.queries[i] = step_.queries[token] + head * step_.query_size();
        task.visible[i] = std::min(start + first + i + 1 - begin, count);
        task.out[i] = step_.out[token] + head * heads_.value;
      }
      task.end = task.visible[task.rows - 1];
      std::copy_n(log2_weights_ + first, task.rows, task.log2_weight);
      run_attention_task(step_.cpu, task, task.rows, thread_);
      std::copy_n(task.log2_weight, task.rows, log2_weights_ + first);
    }
  }

  const LatentStep& step_;
  const LatentHeads& heads_;
  const KernelSet& kernels_;
  Span span_;
  int thread_;
  size_t floats_ = 0;
  Output weights_{}, latents_{};
  Matrix matrix_;  // on `weights_`
  float *packed_, *log2_weights_;
  int32_t pages_[kPages];
  KvHead expanded_;
};

void expand(const LatentStep& step, Span span) {
  const size_t floats = Expansion::floats_for(step, span);
  float* memory = step.cpu.intermediate.take<float>(floats * step.cpu.pool.threads());
  step.cpu.pool.run(step.heads.queries, [&](int head, int thread) {
    Expansion(step, span, memory + floats * thread, thread).run(head);
  });
}

void check_shapes(Output queries, Output latents, const LatentHeads& heads, const KvCache& cache,
                  const Batch& batch, Output out) {
  const auto fits = [](int size, int unit, int most) {
    return size > 0 && size % unit == 0 && size <= most;
  };
  require(heads.queries > 0 &&
              (heads.rotated == 0 || fits(heads.rotated, kHeadSizeUnit, kMaxHeadSize)) &&
              fits(heads.plain, kGroup, kMaxHeadSize - heads.rotated) &&
              fits(heads.value, kGroup, kMaxHeadSize) &&
              fits(heads.latent, kGroup, kMaxLatentRow - heads.rotated),
          "latent heads' sizes must be multiples of 32, with keys and values of at most 512 and "
          "cached rows of at most 640");
  const int tokens = queries.count, row = heads.latent + heads.rotated;
  require(
      queries.width == heads.queries * (heads.plain + heads.rotated) && latents.count == tokens &&
          latents.width >= row && out.is(tokens, heads.queries * heads.value) &&
          cache.is_consistent() && (!heads.rotated || batch.rotation.width == heads.rotated) &&
          std::ssize(heads.latent_norm) == heads.latent &&
          heads.keys.rows == heads.queries * heads.latent && heads.keys.columns == heads.plain &&
          heads.values.rows == out.width && heads.values.columns == heads.latent,
      "latent attention's buffers and weights must match its heads");
}

}  // namespace

void latent_attention(Processor& cpu, Output queries, Output latents, const LatentHeads& heads,
                      Rows<Half> kv, const Batch& batch, Output out) {
  const int bits = heads.cache_bits[0], width = heads.latent + heads.rotated;
  const KvCache cache{kv, 1, width, heads.latent, true, kNoWindow, std::max(bits, 8), bits};
  check_shapes(queries, latents, heads, cache, batch, out);
  const std::vector<Span> spans = spans_of(batch, queries.count, kv.count);
  const SelectedRows selected(*cpu.kernels.attention, cache, batch);
  const LatentStep step{cpu, queries, heads, cache, batch, out, selected};

  const Output rows = latents.columns(latents.width - width, width);
  cpu.each_row(queries.count, heads.queries * heads.rotated, [&](int token) {
    const auto rotate = [&](float* at) {
      cpu.kernels.rotate(at, batch.rotation[token], heads.rotated / 2, heads.interleaved);
    };
    for (int head = 0; head < heads.queries; ++head) {
      rotate(queries[token] + head * step.query_size() + heads.plain);
    }
    float* row = rows[token];
    cpu.kernels.rms_norm(row, heads.latent_norm.data(), heads.eps, heads.latent, row);
    rotate(row + heads.latent);
  });
  const std::vector<Span> pieces = pieces_to_store(cache, batch, spans);
  cpu.pool.run(static_cast<int>(pieces.size()), [&](int piece, int) {
    const auto [first, count] = pieces[piece];
    const KvHead cached = cache.head_for(batch, first, 0);
    for (int token = first; token < first + count; ++token) {
      cpu.kernels.attention->store_kv(cached, batch.index[token], rows[token], rows[token]);
    }
  });

  // Absorbed queries are large, so only a wave of adjacent tokens is made at a time.
  constexpr int kWaveTokens = 64;
  std::vector<Span> wave;
  const auto finish_wave = [&] {
    if (!wave.empty()) absorb(step, wave);
    wave.clear();
  };
  for (const Span span : spans) {
    // Only tokens that attend to everything can share expanded keys.
    Span dense{span.first, 0};
    while (dense.count < span.count && !selected.count(span.first + dense.count)) ++dense.count;
    const bool expands = dense.count && step.expands(dense);
    if (expands) {
      finish_wave();
      expand(step, dense);
    }
    for (int done = expands ? dense.count : 0; done < span.count; done += kWaveTokens) {
      const Span part{span.first + done, std::min(kWaveTokens, span.count - done)};
      if (!wave.empty() && part.first + part.count - wave[0].first > kWaveTokens) finish_wave();
      wave.push_back(part);
    }
  }
  finish_wave();
}

}  // namespace windlass
