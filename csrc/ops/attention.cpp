// Attention in which each group of heads has keys and values of its own.
#include "csrc/ops/attend_spans.h"

namespace windlass {

void attention(Processor& cpu, Output qkv, const Heads& heads, Rows<Half> kv, const Batch& batch,
               Output out) {
  const int tokens = qkv.count, size = heads.size;
  require(heads.kv > 0 && heads.queries > 0 && heads.queries % heads.kv == 0 && size > 0 &&
              size % kHeadSizeUnit == 0 && size <= kMaxHeadSize,
          "heads must come in equal groups, with a size that is a multiple of 16 up to 256");
  require(qkv.width == (heads.queries + 2 * heads.kv) * size &&
              out.is(tokens, heads.queries * size) &&
              kv.width == heads.kv * 2 * kPageTokens * size &&
              heads.query_norm.size() == heads.key_norm.size() &&
              (heads.key_norm.empty() || std::ssize(heads.key_norm) == size) &&
              batch.rotation.width <= size,
          "attention's buffers must match its heads");
  const std::vector<Span> spans = spans_of(batch, tokens, kv.count);
  const KvCache cache{kv, heads.kv, size, size, false};

  const int group = heads.queries / heads.kv;
  const auto prepare = [&](int token, int kv_head) {
    const auto norm_and_rotate = [&](int head, Vector norm) {
      float* at = qkv[token] + head * size;
      if (!norm.empty()) cpu.kernels.rms_norm(at, norm.data(), heads.eps, size, at);
      cpu.kernels.rotate(at, batch.rotation[token], batch.rotation.width / 2, heads.interleaved);
    };
    for (int i = 0; i < group; ++i) norm_and_rotate(kv_head * group + i, heads.query_norm);
    norm_and_rotate(heads.queries + kv_head, heads.key_norm);
    const float* key = qkv[token] + (heads.queries + kv_head) * size;
    cpu.kernels.store_kv(cache.head_for(batch, token, kv_head), batch.index[token], key,
                         key + heads.kv * size);
  };
  constexpr int kStoreTokens = 32;  // a cache line of transposed keys
  const int stores = divide_up(tokens, kStoreTokens);
  cpu.pool.run(heads.kv * stores, [&](int task, int) {
    const int first = task % stores * kStoreTokens;
    for (int token = first; token < std::min(first + kStoreTokens, tokens); ++token) {
      prepare(token, task / stores);
    }
  });
  attend_spans(cpu, qkv.columns(0, out.width), heads.scale, cache, batch, spans, out);
}

}  // namespace windlass
