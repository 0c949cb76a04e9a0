// Attention for many query rows in bfloat16. A stretch of pages is turned into squares once, and
// then all rows go through it.
#pragma once

#include "csrc/isa/attend.h"
#include "csrc/isa/squares.h"

namespace windlass::WINDLASS_ISA {

class HalfAttention {
 public:
  explicit HalfAttention(AttentionTask& task)
      : task_(task),
        kv_(task.kv),
        memory_(*static_cast<Memory*>(task.workspace)),
        key_steps_(kv_.key_size / kSide),
        mix_stride_(kv_.value_size + 16),
        page_bytes_(kv_.page_bytes()) {}

  void run() {
    for (int row = 0; row < task_.rows; ++row) {
      float query[kMaxLatentRow];
      prepare_query(task_, row, query);
      for (int step = 0; step < key_steps_; ++step) {
        const float* at = query + step * kSide;
        queries(row)[step] = narrow(load<Floats>(at), load<Floats>(at + kLanes));
      }
      softmax_[row].begin(task_, row, mix(row));
    }
    for (int start = task_.begin; start < task_.end; start += kStretch) {
      const int count = min(kStretch, task_.end - start);
      for (int at = 0; at < count; at += kPageTokens) convert_page(start, at, count - at);
      next_ = start + kStretch;
      fetched_ = 0;
      // Rows past the end multiply whatever the memory held, and their results are never read.
      for (int row = 0; row < task_.rows; row += kSide) {
        const int rows = min(kSide, task_.rows - row);
        const int used = min(count, task_.visible[row + rows - 1] - start);
        if (used <= 0 || start + used <= task_.visible[row] - task_.window) continue;
        attend(row, rows, start, (used + kSide - 1) / kSide);
      }
    }
    for (int row = 0; row < task_.rows; ++row) softmax_[row].end(task_, row, mix(row));
  }

 private:
  static constexpr int kSide = SquareSums::kSide;
  static constexpr int kStretch = 4 * kPageTokens, kStretchSteps = kStretch / kSide;
  struct Memory {
    Square keys[kStretch / kLanes * kMaxLatentRow / kSide];  // [kLanes positions][step]
    Square values[kMaxLatentRow / kLanes][kStretchSteps];    // [kLanes columns][step]
    Words queries[kMaxQueryRows * (kMaxLatentRow / kSide + 1)];
    Words weights[kSide][kStretchSteps + 1];
    float scores[kSide][kStretch + 16];
    float mix[kMaxQueryRows * (kMaxLatentRow + 16)];
    OpenTable table;
  };
  static_assert(sizeof(Memory) <= kWorkspaceBytes);

  Words* queries(int row) const { return memory_.queries + row * (key_steps_ + 1); }
  float* mix(int row) const { return memory_.mix + row * mix_stride_; }

  INLINE static Floats scaled(const Half* from, Floats) { return floats_at(from); }
  INLINE static Floats scaled(const int8_t* from, Floats scales) {
    return floats_at(from) * scales;
  }

  // Of one row of the open table.
  template <class T>
  INLINE Floats scaled(const T* rows, int stride, int slot, int column) const {
    const Floats scale = sizeof(T) == 1 ? splat(memory_.table.row_scale(slot)) : Floats{};
    return scaled(rows + slot * stride + column, scale);
  }

  // Where the keys of kLanes positions go, from `at` into the stretch.
  INLINE Words* key_squares(int at) const { return memory_.keys[at / kLanes * key_steps_]; }

  // The page `at` positions into a stretch. Only its first `used` slots belong to this sequence.
  void convert_page(int start, int at, int used) const {
    OpenTable& table = memory_.table;
    table.open(keys_at(kv_, start + at));
    table.with_elements([&](const auto* keys) INLINED { convert_keys(keys, at); });
    table.open(values_at(kv_, start + at));
    table.with_elements([&](const auto* rows) INLINED {
      if (kv_.latent) convert_latent_keys(rows, at);
      convert_values(rows, at, used);
    });
  }

  template <class T>
  void convert_keys(const T* keys, int at) const {
    const int size = kv_.key_columns();
    for (int slot = 0; size && slot < kPageTokens; slot += kLanes) {
      Words* out = key_squares(at + slot) + (kv_.key_size - size) / 2;
      const Floats scales = sizeof(T) == 1 ? load<Floats>(memory_.table.scales() + slot) : Floats{};
      const auto column = [&](int i) INLINED {
        const Floats own = scaled(keys + i * kPageTokens + slot, scales);
        if (sizeof(T) > 1 || !kv_.anchored) return rounded_top(own);
        const OpenTable& table = memory_.table;
        return rounded_top(fma(load<Floats>(table.shares() + slot), splat(table.anchor()[i]), own));
      };
      for (int i = 0; i < size; i += 2) out[i / 2] = pair_tops(column(i), column(i + 1));
    }
  }

  template <class T>
  void convert_latent_keys(const T* rows, int at) const {
    const int size = kv_.value_columns();
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      Words* out = key_squares(at + slot);
      for (int column = 0; column < size; column += kSide, out += kLanes) {
        Words pairs[kLanes];
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          pairs[lane] = narrow(scaled(rows, size, slot + lane, column),
                               scaled(rows, size, slot + lane, column + kLanes));
        }
        transpose_square([&](int lane) INLINED { return pairs + lane; },
                         [&](int i, Words pair) INLINED { out[i] = pair; });
      }
    }
  }

  template <class T>
  void convert_values(const T* rows, int at, int used) const {
    const int stride = kv_.value_columns();
    for (int slot = 0; slot < kPageTokens; slot += 2) {
      const int pair = (at + slot) / 2;
      for (int column = 0; column < kv_.value_size; column += kLanes) {
        const auto value = [&](int of) INLINED {
          return of < used ? rounded_top(scaled(rows, stride, of, column)) : Words{};
        };
        memory_.values[column / kLanes][pair / kLanes][pair % kLanes] =
            pair_tops(value(slot), value(slot + 1));
      }
    }
  }

  // A few more lines of the next stretch.
  INLINE void fetch_ahead() {
    if (next_ >= task_.end) return;
    const uint8_t* at = page_at(kv_, next_) + fetched_;
    UNROLL for (int line = 0; line < 4; ++line) __builtin_prefetch(at + 64 * line, 0, 2);
    fetched_ += 256;
    if (fetched_ < page_bytes_) return;
    fetched_ = 0;
    next_ = (next_ + kPageTokens - task_.begin) % kStretch ? next_ + kPageTokens : task_.end;
  }

  void attend(int first, int rows, int start, int steps) {
    const auto meanwhile = [&](int) INLINED { fetch_ahead(); };
    for (int step = 0; step < steps; ++step) {
      tiles_.begin(nullptr, 0, true);
      tiles_.add<kBfloat16>(queries(first), key_steps_ + 1, memory_.keys[2 * step * key_steps_],
                            key_steps_ * kLanes, key_steps_, meanwhile);
      tiles_.end(memory_.scores[0] + step * kSide, sizeof memory_.scores[0]);
    }
    for (int r = 0; r < rows; ++r) {
      softmax_[first + r].weigh(memory_.scores[r], steps * kSide, task_.visible[first + r] - start,
                                mix(first + r), kv_.value_size,
                                [&](int at, Floats early, Floats late) INLINED {
                                  memory_.weights[r][at / kSide] = narrow(early, late);
                                });
    }
    for (int column = 0; column < kv_.value_size; column += kSide) {
      tiles_.begin(mix(first) + column, mix_stride_ * sizeof(float), true);
      tiles_.add<kBfloat16>(memory_.weights[0], kStretchSteps + 1,
                            memory_.values[column / kLanes][0], kStretchSteps * kLanes, steps,
                            meanwhile);
      tiles_.end(mix(first) + column, mix_stride_ * sizeof(float));
    }
  }

  AttentionTask& task_;
  const KvHead kv_;
  Memory& memory_;
  int key_steps_, mix_stride_, page_bytes_;
  int next_ = 0, fetched_ = 0;  // the page that is being prefetched, and how many bytes of it
  RunningSoftmax softmax_[kMaxQueryRows];
  SquareSums tiles_;
};

inline void attend_halves(AttentionTask& task) { HalfAttention(task).run(); }

}  // namespace windlass::WINDLASS_ISA
