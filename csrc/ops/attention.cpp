// Attention in which each group of heads has keys and values of its own.
#include "csrc/ops/selected_rows.h"

namespace windlass {

void attention(Processor& cpu, Output qkv, const Heads& heads, Rows<Half> kv, const Batch& batch,
               Output out) {
  const int tokens = qkv.count, size = heads.size;
  require(heads.kv > 0 && heads.queries > 0 && heads.queries % heads.kv == 0 && size > 0 &&
              size % kHeadSizeUnit == 0 && size <= kMaxHeadSize,
          "heads must come in equal groups, with a size that is a multiple of 16 up to 512");
  const auto [key_bits, value_bits] = heads.cache_bits;
  const int window = heads.window ? heads.window : kNoWindow;
  const bool anchored = key_bits < 8 && !batch.selected_group;  // as CacheMode.anchors has it
  const KvCache cache{kv, heads.kv, size, size, false, window, key_bits, value_bits, anchored};
  require(qkv.width == (heads.queries + (heads.keys_are_values ? 1 : 2) * heads.kv) * size &&
              out.is(tokens, heads.queries * size) && cache.is_consistent() &&
              heads.query_norm.size() == heads.key_norm.size() &&
              (heads.key_norm.empty() || std::ssize(heads.key_norm) == size) &&
              (heads.sinks.empty() || std::ssize(heads.sinks) == heads.queries) &&
              heads.window >= 0 && batch.rotation.width <= size,
          "attention's buffers must match its heads");
  const std::vector<Span> spans = spans_of(batch, tokens, kv.count, cache.window);
  const SelectedRows selected(*cpu.kernels.attention, cache, batch);
  const std::vector<float> ones(heads.norms_values ? size : 0, 1.0f);

  const int group = heads.queries / heads.kv;
  const auto prepare = [&](int token, int kv_head) {
    const auto norm_and_rotate = [&](int head, Vector norm) {
      float* at = qkv[token] + head * size;
      if (!norm.empty()) cpu.kernels.rms_norm(at, norm.data(), heads.eps, size, at);
      cpu.kernels.rotate(at, batch.rotation[token], batch.rotation.width / 2, heads.interleaved);
    };
    for (int i = 0; i < group; ++i) norm_and_rotate(kv_head * group + i, heads.query_norm);
    float *key = qkv[token] + (heads.queries + kv_head) * size, copy[kMaxHeadSize];
    if (heads.keys_are_values) std::copy_n(key, size, copy);
    float* value = heads.keys_are_values ? copy : key + heads.kv * size;
    if (heads.norms_values) cpu.kernels.rms_norm(value, ones.data(), heads.eps, size, value);
    norm_and_rotate(heads.queries + kv_head, heads.key_norm);
    cpu.kernels.attention->store_kv(cache.head_for(batch, token, kv_head), batch.index[token], key,
                                    value);
  };
  const std::vector<Span> pieces = pieces_to_store(cache, batch, spans);
  const int stores = static_cast<int>(pieces.size());
  cpu.pool.run(heads.kv * stores, [&](int task, int) {
    const auto [first, count] = pieces[task % stores];
    for (int token = first; token < first + count; ++token) prepare(token, task / stores);
  });
  attend_spans(cpu, qkv.columns(0, out.width), heads.scale, cache, batch, spans, out, heads.sinks,
               &selected);
}

}  // namespace windlass
