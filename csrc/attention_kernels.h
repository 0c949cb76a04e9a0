// Attention's single-threaded kernels, which each instruction set compiles by themselves.
#pragma once

#include "csrc/kernel_set.h"

namespace windlass {

constexpr int kPageTokens = 64;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxLatentRow = 640;
constexpr int kMaxQueryRows = 128;  // in one AttentionTask
constexpr int kNoWindow = 1 << 30;

// Of a page's rows of one size. `row_bytes` in engine/kernels/cache_mode.py is its twin.
[[gnu::always_inline]] constexpr int table_bytes(int size, int bits, bool anchored = false) {
  if (bits == 16 || size == 0) return kPageTokens * 2 * size;
  const int units = (size + 31) / 32;
  return kPageTokens * (2 + units * 4 * bits + (anchored ? 2 + units : 0));
}

// A page of one KV head is a table of keys as [key_columns][kPageTokens], then one of values as
// [kPageTokens][value_columns]. A latent key begins with a row of the second, and its value begins
// the key. In float16 that row is the whole key.
struct KvHead {
  Half* first_page;
  size_t page_stride;
  int key_size;
  int value_size;
  bool latent;
  const int32_t* pages;                // one sequence's
  int key_bits = 16, value_bits = 16;  // of the two tables
  bool anchored = false;               // of the first

  [[gnu::always_inline]] int value_columns() const {
    return latent && value_bits == 16 ? key_size : value_size;
  }
  [[gnu::always_inline]] int key_columns() const {
    return latent ? key_size - value_columns() : key_size;
  }
  [[gnu::always_inline]] int key_bytes() const {
    return table_bytes(key_columns(), key_bits, anchored);
  }
  [[gnu::always_inline]] int page_bytes() const {
    return key_bytes() + table_bytes(value_columns(), value_bits);
  }
};

// Query rows that share a KV head, against a range of positions that starts on a page.
struct AttentionTask {
  KvHead kv;
  int begin;
  int end;
  int rows;
  float scale;
  int window = kNoWindow;  // a row sees only this many of the last that are visible to it
  bool resumes = false;    // from the `out` and `log2_weight` of other positions
  bool has_sinks = false;  // whether `log2_weight` starts as the score of a key with no value
  void* workspace;
  const float* queries[kMaxQueryRows];
  int visible[kMaxQueryRows];  // positions below this; never falls from one row to the next
  float* out[kMaxQueryRows];
  float log2_weight[kMaxQueryRows];  // set by the kernel: of the sum that it divided by
};

struct AttentionKernels {
  // Slots of a quantised page share bytes, so only one thread at a time may write to a head's.
  // It must write the first slot first.
  void (*store_kv)(const KvHead&, int position, const float* key, const float* value);
  // A quantised latent comes as `hadamard` left it, and the rotated key as it was.
  void (*load_latent)(const KvHead&, int position, float* out);
  // Adjacent positions, which lie within one page on either side. Both have the same bits, and no
  // anchor.
  void (*copy_kv)(const KvHead& from, int position, int count, const KvHead& to, int place);
  void (*hadamard)(float* x, int size);
  void (*attend)(AttentionTask&);
  void (*attend_halves)(
      AttentionTask&);  // for sizes that are multiples of 32, in a set that rounds
};

}  // namespace windlass
