// The ops of engine/kernels/residual_ops.py, on the terms of ops.h.
#pragma once

#include "csrc/ops/recurrent.h"

namespace windlass {

// What reading the streams gives. `result` is cleared, or gets `input` too if `echo`.
struct LayerStart {
  Output input, result, shares;
  bool echo;
};

struct HyperMix {
  int streams, rounds;
  float eps;
  Vector scales, bias, norm;
  float norm_eps;
};

struct NgramWeights {
  Vector key_norm, query_norm, value_norm, convolution;
  int dilation;
  float eps;
};

void norm_runs(Processor&, Input x, int runs, Vector weight, float eps, Output);
void take_columns(Processor&, Input x, int first, float silu_scale, Output);
void blend(Processor&, Output normed, Input gates, Input logits, const LayerStart&);
// `logits` has no columns for the streams' mean.
void collapse(Processor&, Input streams, Input logits, const HyperMix&, const LayerStart&);
void spread(Processor&, Input result, Input shares, Output streams);
// `mixed` is working memory, as large as `streams`.
void add_ngrams(Processor&, Input projected, const NgramWeights&, Output states,
                Rows<const int32_t> passes, Output mixed, Output streams);

// Row i of `out` is the bytes of files[which[i]] from offsets[i].
void gather_rows(Processor&, std::span<const platform::FileMapping* const> files,
                 std::span<const int32_t> which, std::span<const int64_t> offsets,
                 Rows<uint8_t> out);

}  // namespace windlass
