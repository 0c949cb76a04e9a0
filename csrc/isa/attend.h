// Attention over pages, one at a time with a running softmax. Keys are stored transposed, so that
// both products are the one float micro-kernel. Quantised rows enter it as int8, and their scales
// go into the scores and the weights.
#pragma once

#include "csrc/isa/kv_pages.h"
#include "csrc/isa/panel.h"
#include "csrc/isa/rows.h"

namespace windlass::WINDLASS_ISA {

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

inline void transpose_keys(const int8_t* page, int size, int8_t* out) {
  const Words by_column = lane_words([](int lane) { return 0x0C080400 + lane % 4 * 0x01010101; });
  const Words in_order = lane_words([](int lane) { return lane % kQuads * 4 + lane / kQuads; });
  for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    for (int column = 0; column < size; column += 16) {
      Words fours[4];
      load_columns([&](int lane) INLINED { return page + (slot + lane) * size + column; }, fours);
      UNROLL for (int i = 0; i < 4; ++i) {
        const Words runs = pick_words(pick_bytes(fours[i], by_column), in_order);
        UNROLL for (int run = 0; run < 4; ++run) {
          __builtin_memcpy(out + (column + 4 * i + run) * kPageTokens + slot,
                           reinterpret_cast<const int8_t*>(&runs) + run * kLanes, kLanes);
        }
      }
    }
  }
}

template <class T>
struct CachedRows {
  const T* data;
  int count, width;
  size_t stride;
};

// out[kRows][width] gets, or gains, left[kRows][count] times `right`. Meanwhile the same part of
// `upcoming`, which is quantised if `right` is, is fetched from RAM.
template <int kRows, int kLeftStride, int kOutStride, class T>
[[gnu::noinline]] void multiply_cached(const float* left, const CachedRows<T> right,
                                       const Table& upcoming, bool accumulate, float* out) {
  // Few rows need more vectors, to have enough sums in flight.
  constexpr int kVectors = kRows * 4 + 5 <= kRegisters ? 4 : 2;
  constexpr bool kHalves = sizeof(T) == sizeof(Half);
  const int bits = kHalves ? 16 : upcoming.bits;
  const size_t ahead_stride = right.stride * bits / 8;
  for (int first = 0; first < right.width; first += kVectors * kLanes) {
    const uint8_t* ahead = (kHalves ? upcoming.data : upcoming.planes()) + first * bits / 8;
    with_constant<kVectors>((right.width - first) / kLanes, [&]<int kCount>() INLINED {
      const auto column = [&](int k, int v) INLINED {
        const size_t offset = v * kLanes * sizeof(T);
        if (offset % 64 == 0) __builtin_prefetch(ahead + k * ahead_stride + offset, 0, 2);
        return floats_at(right.data + k * right.stride + first + v * kLanes);
      };
      multiply_panel<kRows, kCount>([&](int r) INLINED { return left + r * kLeftStride; }, column,
                                    right.count, accumulate, out + first, kOutStride);
    });
  }
}

// A row's query, scaled for scores in powers of two, and transformed as the keys are.
INLINE void prepare_query(const AttentionTask& task, int row, float* out) {
  scale_into(task.queries[row], task.scale * kLog2E, false, task.kv.key_size, out);
  spread_key(task.kv, out);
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
    if (task.resumes) spread_value(task.kv, mix);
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
    spread_value(task.kv, task.out[row]);
    task.log2_weight[row] = peak_ + __builtin_log2f(sum);
  }

 private:
  Floats sum_;
  float peak_;
  int window_;
};

class PanelAttention {
 public:
  explicit PanelAttention(AttentionTask& task)
      : task_(task), kv_(task.kv), memory_(*static_cast<Memory*>(task.workspace)) {}

  void run() {
    for (int row = 0; row < task_.rows; ++row) {
      prepare_query(task_, row, memory_.queries[row]);
      softmax_[row].begin(task_, row, memory_.mix[row]);
    }
    const int panels = (task_.rows + kPanelRows - 1) / kPanelRows;
    const int panel_rows = (task_.rows + panels - 1) / panels;
    for (int position = task_.begin; position < task_.end; position += kPageTokens) {
      open_page(position);
      for (int first = 0; first < task_.rows; first += panel_rows) {
        const int rows = min(panel_rows, task_.rows - first);
        const int used = min(kPageTokens, task_.visible[first + rows - 1] - position);
        if (used <= 0 || position + used <= task_.visible[first] - task_.window) continue;
        score(first, rows);
        weigh(first, rows, position);
        mix(first, rows, used);
      }
    }
    for (int row = 0; row < task_.rows; ++row) softmax_[row].end(task_, row, memory_.mix[row]);
  }

 private:
  // Padded, so that rows don't share cache sets.
  static constexpr int kStride = kMaxLatentRow + 16;
  using Scores = float[kPanelRows][kPageTokens];
  struct Memory {
    float queries[kMaxQueryRows][kStride], mix[kMaxQueryRows][kStride];
    Scores scores, rotated_scores;
    Half latent_keys[kMaxLatentRow * kPageTokens];
    OpenTable keys, values;
  };
  static_assert(sizeof(Memory) <= kWorkspaceBytes);

  INLINE void open_page(int position) {
    const int next = min(position + kPageTokens, task_.end - 1);
    const Table values = values_at(kv_, position);
    memory_.keys.open(keys_at(kv_, position));
    memory_.values.open(values);
    during_keys_ = keys_at(kv_, next);
    during_values_ = values_at(kv_, next);
    prefetch_scales(during_keys_);
    prefetch_scales(during_values_);
    if (kv_.latent) {
      memory_.values.with_elements([&]<class T>(const T* rows) INLINED {
        transpose_keys(rows, values.size, reinterpret_cast<T*>(memory_.latent_keys));
      });
    } else if (kv_.key_bits == 16 && kv_.value_bits == 16) {  // half as far ahead will do
      during_values_ = during_keys_;
      during_keys_ = values;
    }
  }

  INLINE static void prefetch_scales(const Table& table) {
    if (!table.quantised()) return;
    __builtin_prefetch(table.data);
    __builtin_prefetch(table.data + 64);
    for (int i = 0; table.anchored && i < kPageTokens + table.size; i += 32) {
      __builtin_prefetch(table.shares() + i);
    }
  }

  // `out` gets the products of some columns of the queries with transposed keys.
  template <class T>
  INLINE static void multiply_keys(const float* queries, int rows, const T* keys, int size,
                                   const float* scales, const Table& upcoming, Scores& out) {
    with_constant<kPanelRows>(rows, [&]<int kRows>() INLINED {
      const CachedRows<T> right{keys, size, kPageTokens, kPageTokens};
      multiply_cached<kRows, kStride, kPageTokens>(queries, right, upcoming, false, out[0]);
    });
    for (int r = 0; scales && r < rows; ++r) {
      UNROLL for (int i = 0; i < kPageTokens; i += kLanes) {
        store(out[r] + i, load<Floats>(out[r] + i) * load<Floats>(scales + i));
      }
    }
  }

  INLINE void score(int first, int rows) const {
    const float* queries = memory_.queries[first];
    const int own = kv_.key_columns(), shared = kv_.key_size - own;
    if (shared) {
      memory_.values.with_elements([&]<class T>(const T*) INLINED {
        multiply_keys(queries, rows, reinterpret_cast<const T*>(memory_.latent_keys), shared,
                      memory_.values.scales(), during_values_, memory_.scores);
      });
    }
    if (!own) return;
    memory_.keys.with_elements([&](const auto* keys) INLINED {
      multiply_keys(queries + shared, rows, keys, own, memory_.keys.scales(), during_keys_,
                    shared ? memory_.rotated_scores : memory_.scores);
    });
    for (int r = 0; kv_.anchored && r < rows; ++r)
      add_anchor(memory_.queries[first + r], memory_.scores[r]);
    if (shared)
      scale_into(memory_.rotated_scores[0], 1, true, rows * kPageTokens, memory_.scores[0]);
  }

  INLINE void add_anchor(const float* query, float* scores) const {
    Floats products{};
    for (int i = 0; i < kv_.key_size; i += kLanes) {
      products = fma(load<Floats>(query + i), load<Floats>(memory_.keys.anchor() + i), products);
    }
    scale_into(memory_.keys.shares(), sum_lanes(products), true, kPageTokens, scores);
  }

  INLINE void weigh(int first, int rows, int position) {
    const float* scales = memory_.values.scales();
    for (int r = 0; r < rows; ++r) {
      float* scores = memory_.scores[r];
      const auto put = [&](int at, Floats weights) INLINED {
        store(scores + at, scales ? weights * load<Floats>(scales + at) : weights);
      };
      softmax_[first + r].weigh(scores, kPageTokens, task_.visible[first + r] - position,
                                memory_.mix[first + r], kv_.value_size,
                                [&](int at, Floats early, Floats late) INLINED {
                                  put(at, early);
                                  put(at + kLanes, late);
                                });
    }
  }

  INLINE void mix(int first, int rows, int used) const {
    memory_.values.with_elements([&]<class T>(const T* values) INLINED {
      const CachedRows<T> right{values, used, kv_.value_size, size_t(kv_.value_columns())};
      with_constant<kPanelRows>(rows, [&]<int kRows>() INLINED {
        multiply_cached<kRows, kPageTokens, kStride>(memory_.scores[0], right, during_values_, true,
                                                     memory_.mix[first]);
      });
    });
  }

  AttentionTask& task_;
  const KvHead kv_;
  Memory& memory_;
  Table during_keys_{}, during_values_{};  // what to prefetch in the product with each
  RunningSoftmax softmax_[kMaxQueryRows];
};

inline void attend(AttentionTask& task) { PanelAttention(task).run(); }

}  // namespace windlass::WINDLASS_ISA
