// Attention's single-threaded kernels, which each instruction set compiles by themselves.
#pragma once

#include "csrc/kernel_set.h"

namespace windlass {

constexpr int kPageTokens = 64;
constexpr int kMaxHeadSize = 512;
constexpr int kMaxLatentRow = 640;
constexpr int kMaxQueryRows = 128;  // in one AttentionTask
constexpr int kNoWindow = 1 << 30;

// A page of one KV head is its keys as [key_size][kPageTokens], then its values as
// [kPageTokens][value_size]. A latent page is [kPageTokens][key_size]: values begin the keys.
struct KvHead {
  Half* first_page;
  size_t page_stride;
  int key_size;
  int value_size;
  bool latent;
  const int32_t* pages;  // one sequence's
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
  void (*store_kv)(const KvHead&, int position, const float* key, const float* value);
  void (*load_latent)(const KvHead&, int position, float* out);
  void (*attend)(AttentionTask&);
  void (*attend_amx)(AttentionTask&);  // for sizes that are multiples of 32, in a set with AMX
};

}  // namespace windlass
