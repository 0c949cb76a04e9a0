// Attention to a window of recent rows and to pooled keys, on the terms of ops.h.
#pragma once

#include "csrc/ops/indexer.h"

namespace windlass {

struct CompressedHeads {
  int queries, window;
  float scale;
  Vector row_norm, sinks;
  float eps;
};

// `states` has a row for each slot. `keys` is null for a layer with a window alone.
void compressed_attention(Processor&, Output queries, Output rows, const CompressedHeads&,
                          Rows<Half> states, Rows<const int32_t> passes, const PooledPages* keys,
                          const Batch&, Output);

}  // namespace windlass
