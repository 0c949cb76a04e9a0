// What grouped and latent attention share: a batch's spans, and attending over cached pages.
#pragma once

#include "csrc/attention_kernels.h"
#include "csrc/ops/ops.h"

namespace windlass {

// Adjacent tokens of a batch, which are also adjacent in one sequence.
struct Span {
  int first, count;
};

// Throws unless the batch describes that many tokens, all of them within a cache of `pages`.
// Pages that lie before every token's window may be anything.
std::vector<Span> spans_of(const Batch&, int tokens, int pages, int window = kNoWindow);

// Rows that a token attends to in place of all that it sees. They are copied together first.
struct Gathering {
  // 0 for a token that takes all.
  virtual int count(int token) const = 0;
  // To the start of `out`. `first` is a multiple of kPageTokens.
  virtual void copy(int token, int head, int first, int count, const KvHead& out) const = 0;

 protected:
  ~Gathering() = default;
};

struct KvCache {
  Rows<Half> pages;
  int heads, key_size, value_size;
  bool latent;
  int window = kNoWindow;
  int key_bits = 16, value_bits = 16;  // these three as in KvHead
  bool anchored = false;

  // Whether the pages have just the room that the rest calls for.
  bool is_consistent() const {
    const auto known = [](int bits) { return bits == 16 || (bits >= 2 && bits <= 8); };
    const KvHead head{nullptr, 0,        key_size,   value_size, latent,
                      nullptr, key_bits, value_bits, anchored};
    return known(key_bits) && known(value_bits) &&
           pages.width * sizeof(Half) == size_t(heads) * head.page_bytes();
  }

  KvHead head_for(const Batch& batch, int token, int head) const {
    return {pages.data + head * (pages.width / heads),
            size_t(pages.stride),
            key_size,
            value_size,
            latent,
            batch.page_table[batch.sequence[token]],
            key_bits,
            value_bits,
            anchored};
  }
};

// The spans, cut so that different threads may store different pieces.
std::vector<Span> pieces_to_store(const KvCache&, const Batch&, std::span<const Span>);

// How many query rows of a KV head to give one AttentionTask, of `rows` in all.
int rows_per_attention_task(const Processor&, int rows);
// It rounds as suits a task of `like_rows`.
void run_attention_task(const Processor&, AttentionTask&, int like_rows, int thread);

// `queries` and `out` have a row for each of the spans' tokens, in their order, with each KV head's
// group of heads side by side. `sinks` has a score for each head, or none.
void attend_spans(Processor&, Input queries, float scale, const KvCache&, const Batch&,
                  std::span<const Span>, Output out, Vector sinks = {}, const Gathering* = nullptr);

}  // namespace windlass
