// The ops that choose which keys a token attends to, on the terms of ops.h.
#pragma once

#include "csrc/ops/attend_spans.h"
#include "csrc/ops/recurrent.h"

namespace windlass {

constexpr int kMaxPooledSize = 512;

struct Pooling {
  int size, group;
  bool overlaps;
  int first_turned, turned;
  bool interleaved;
  Vector norm, norm_bias, gate_bias;  // the last two are empty for none
  float eps;

  int values() const { return size * (1 + overlaps); }
  int inputs() const { return values() * (gate_bias.empty() ? 1 : 2); }
  int members() const { return group * (1 + overlaps); }
};

// The cached keys of a batch's sequences. A key lies in the page of its group's last token.
struct PooledPages {
  PooledPages(const Pooling&, Rows<Half> pages, const Batch&);

  Half* key(int token, int number) const {
    const int last = (number + 1) * group - 1;
    const int page = batch.page_table[batch.sequence[token]][last / kPageTokens];
    return pages[page] + last % kPageTokens / group * size;
  }
  // How many a token sees.
  int count(int token) const { return (batch.index[token] + 1) / group; }

  int size, group;
  Rows<Half> pages;
  const Batch& batch;
};

// Saturating.
void store_halves(const float* x, int size, Half* out);

// As read_passes, which must also agree with the batch.
std::vector<StatePass> read_passes_of(const Batch&, Rows<const int32_t> table, int slots);

// `states` and `passes` are as for delta_rule, and unused if a group is one token.
void pool_keys(Processor&, Input projected, const Pooling&, Rows<Half> pages, Output states,
               Rows<const int32_t> passes, const Batch&);
// `weights` ends with a column for each head. It and `query_norm` may be empty.
void select_keys(Processor&, Output queries, Input weights, Vector query_norm, const Pooling&,
                 Rows<Half> pages, const Batch&, Rows<int32_t> out);

}  // namespace windlass
