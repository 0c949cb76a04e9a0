// The ops of gated and recurrent layers, on the terms of ops.h.
#pragma once

#include "csrc/ops/ops.h"

namespace windlass {

constexpr int kMostTaps = 8;  // of a convolution

struct StatePass {
  int first, stop, source, target, cut, spare;
};

inline const StatePass& pass_of(std::span<const StatePass> passes, int token) {
  return *std::ranges::upper_bound(passes, token, {}, &StatePass::stop);
}

// Throws unless they cover that many tokens, and name only that many slots.
std::vector<StatePass> read_passes(Rows<const int32_t> table, int tokens, int slots);

struct DeltaHeads {
  int keys, values, size;
  bool tiled;
  Vector convolution, decay_rates, decay_bias, norm;
  float eps;
  bool sigmoid_gates;
  float least_decay;
};

// Each has a row for every token.
struct DeltaInputs {
  Input convolved, gates, writes, times;
};

// Parts a row of projections. `gates` and `times` have no data unless they come apart from it.
DeltaInputs delta_inputs(Input projected, Input gates, Input times, const DeltaHeads&);
// `states` has a row for each slot, and `passes` one for each sequence. `mixed` is working memory,
// as wide as all the inputs but the gates.
void delta_rule(Processor&, const DeltaInputs&, const DeltaHeads&, Output states,
                Rows<const int32_t> passes, Output mixed, Output);
void sigmoid_gate(Processor&, Input gates, Output x);
void norm_parts(Processor&, Output x, std::span<const Vector> weights, float eps);

}  // namespace windlass
