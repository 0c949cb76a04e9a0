// Attention over float16 pages, a page at a time with a running softmax. Keys are stored
// transposed, so that both products are the one float micro-kernel.
#pragma once

#include "csrc/attention_kernels.h"
#include "csrc/isa/panel.h"
#include "csrc/isa/rows.h"

namespace windlass::WINDLASS_ISA {

INLINE Half* keys_at(const KvHead& kv, int position) {
  return kv.first_page + kv.pages[position / kPageTokens] * kv.page_stride;
}

template <class T>
INLINE T* values_of(const KvHead& kv, T* page) {
  return kv.latent ? page : page + kPageTokens * kv.key_size;
}

INLINE int value_stride(const KvHead& kv) { return kv.latent ? kv.key_size : kv.value_size; }

INLINE Halves saturated_halves(const float* from) {
  constexpr float kLargest = 65504.0f;
  const Floats x = load<Floats>(from);
  return to_halves(x > kLargest ? splat(kLargest) : x < -kLargest ? splat(-kLargest) : x);
}

inline void store_kv(const KvHead& kv, int position, const float* key, const float* value) {
  Half* page = keys_at(kv, position);
  const int slot = position % kPageTokens, stride = value_stride(kv);
  for (int i = 0; i < stride; i += kLanes) {
    store(values_of(kv, page) + slot * stride + i, saturated_halves((kv.latent ? key : value) + i));
  }
  if (kv.latent) return;
  for (int i = 0; i < kv.key_size; i += kLanes) {
    const Halves halves = saturated_halves(key + i);
    for (int lane = 0; lane < kLanes; ++lane) page[(i + lane) * kPageTokens + slot] = halves[lane];
  }
}

inline void load_latent(const KvHead& kv, int position, float* out) {
  const Half* row = keys_at(kv, position) + position % kPageTokens * kv.key_size;
  for (int i = 0; i < kv.key_size; i += kLanes) store(out + i, to_floats(load<Halves>(row + i)));
}

// From a latent page's rows to keys as other pages store them.
inline void transpose_keys(const Half* page, int size, Half* out) {
  for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    for (int column = 0; column < size; column += 8) {
      Words pairs[4];
      load_columns([&](int lane) INLINED { return page + (slot + lane) * size + column; }, pairs);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Words both = join_tops(pairs[i] << 16, pairs[i]);
        Half* to = out + (column + 2 * i) * kPageTokens + slot;
        store(to, load<Halves>(&both));
        store(to + kPageTokens, load<Halves>(reinterpret_cast<const Half*>(&both) + kLanes));
      }
    }
  }
}

struct HalfRows {
  const Half* data;
  int count, width;
  size_t stride;
};

// out[kRows][width] gets, or gains, left[kRows][count] times `right`. Meanwhile the same part of
// `upcoming` is fetched from RAM.
template <int kRows, int kLeftStride, int kOutStride>
[[gnu::noinline]] void multiply_halves(const float* left, const HalfRows right,
                                       const Half* upcoming, bool accumulate, float* out) {
  // Few rows need more vectors, to have enough sums in flight.
  constexpr int kVectors = kRows * 4 + 5 <= kRegisters ? 4 : 2;
  for (int first = 0; first < right.width; first += kVectors * kLanes) {
    with_constant<kVectors>((right.width - first) / kLanes, [&]<int kCount>() INLINED {
      const auto column = [&](int k, int v) INLINED {
        const size_t at = k * right.stride + first + v * kLanes;
        if (v * kLanes * sizeof(Half) % 64 == 0) __builtin_prefetch(upcoming + at, 0, 2);
        return to_floats(load<Halves>(right.data + at));
      };
      multiply_panel<kRows, kCount>([&](int r) INLINED { return left + r * kLeftStride; }, column,
                                    right.count, accumulate, out + first, kOutStride);
    });
  }
}

// For one row of a task, whose weighted sum of values so far is in `mix`.
class RunningSoftmax {
 public:
  void begin(const AttentionTask& task, int row, float* mix) {
    const bool weighted = task.resumes || task.has_sinks;
    sum_ = Floats{weighted ? 1.0f : 0.0f};
    peak_ = weighted ? task.log2_weight[row] : -1e30f;
    window_ = task.window;
    for (int i = 0; i < task.kv.value_size; i += kLanes) {
      store(mix + i, task.resumes ? load<Floats>(task.out[row] + i) : Floats{});
    }
  }

  // Turns scores into weights, for put(index, vector, next vector), and rescales `mix` to match.
  template <class Put>
  INLINE void weigh(float* scores, int count, int visible, float* mix, int size, Put put) {
    for (int i = visible < 0 ? 0 : visible; i < count; ++i) scores[i] = -__builtin_inff();
    for (int i = 0; i < min(visible - window_, count); ++i) scores[i] = -__builtin_inff();
    Floats peaks = splat(peak_);
    for (int i = 0; i < count; i += 2 * kLanes) {
      peaks = max(max(load<Floats>(scores + i), load<Floats>(scores + i + kLanes)), peaks);
    }
    if (const float peak = max_lane(peaks); peak > peak_) {
      const Floats shrink = exp2(splat(peak_ - peak));
      for (int i = 0; i < size; i += kLanes) store(mix + i, load<Floats>(mix + i) * shrink);
      sum_ *= shrink;
      peak_ = peak;
    }
    const Floats peak = splat(peak_);
    Floats sum = sum_;
    for (int i = 0; i < count; i += 2 * kLanes) {
      const Floats early = exp2(load<Floats>(scores + i) - peak);
      const Floats late = exp2(load<Floats>(scores + i + kLanes) - peak);
      put(i, early, late);
      sum += early + late;
    }
    sum_ = sum;
  }

  void end(AttentionTask& task, int row, const float* mix) const {
    const float sum = sum_lanes(sum_);
    scale_into(mix, sum == 0 ? 0 : 1 / sum, false, task.kv.value_size, task.out[row]);
    task.log2_weight[row] = peak_ + __builtin_log2f(sum);
  }

 private:
  Floats sum_;
  float peak_;
  int window_;
};

inline void attend(AttentionTask& task) {
  // Padded, so that rows don't share cache sets.
  constexpr int kStride = kMaxLatentRow + 16;
  struct Memory {
    float queries[kMaxQueryRows][kStride], mix[kMaxQueryRows][kStride];
    float scores[kPanelRows][kPageTokens];
    Half keys[kMaxLatentRow * kPageTokens];
  };
  static_assert(sizeof(Memory) <= kWorkspaceBytes);
  Memory& memory = *static_cast<Memory*>(task.workspace);
  const KvHead kv = task.kv;
  RunningSoftmax softmax[kMaxQueryRows];
  for (int row = 0; row < task.rows; ++row) {
    scale_into(task.queries[row], task.scale * kLog2E, false, kv.key_size, memory.queries[row]);
    softmax[row].begin(task, row, memory.mix[row]);
  }
  const int panels = (task.rows + kPanelRows - 1) / kPanelRows;
  const int panel_rows = (task.rows + panels - 1) / panels;

  for (int position = task.begin; position < task.end; position += kPageTokens) {
    const Half* page = keys_at(kv, position);
    const Half* next_page = keys_at(kv, min(position + kPageTokens, task.end - 1));
    if (kv.latent) transpose_keys(page, kv.key_size, memory.keys);
    const HalfRows keys{kv.latent ? memory.keys : page, kv.key_size, kPageTokens, kPageTokens};
    for (int first = 0; first < task.rows; first += panel_rows) {
      const int rows = min(panel_rows, task.rows - first);
      const int used = min(kPageTokens, task.visible[first + rows - 1] - position);
      if (used <= 0 || position + used <= task.visible[first] - task.window) continue;
      const HalfRows values{values_of(kv, page), used, kv.value_size, size_t(value_stride(kv))};
      with_constant<kPanelRows>(rows, [&]<int kRows>() INLINED {
        multiply_halves<kRows, kStride, kPageTokens>(memory.queries[first], keys,
                                                     kv.latent ? next_page : values.data, false,
                                                     memory.scores[0]);
      });
      for (int r = 0; r < rows; ++r) {
        float* scores = memory.scores[r];
        softmax[first + r].weigh(scores, kPageTokens, task.visible[first + r] - position,
                                 memory.mix[first + r], kv.value_size,
                                 [&](int at, Floats early, Floats late) INLINED {
                                   store(scores + at, early);
                                   store(scores + at + kLanes, late);
                                 });
      }
      with_constant<kPanelRows>(rows, [&]<int kRows>() INLINED {
        multiply_halves<kRows, kPageTokens, kStride>(memory.scores[0], values, next_page, true,
                                                     memory.mix[first]);
      });
    }
  }
  for (int row = 0; row < task.rows; ++row) softmax[row].end(task, row, memory.mix[row]);
}

}  // namespace windlass::WINDLASS_ISA
