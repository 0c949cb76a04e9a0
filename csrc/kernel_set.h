// The single-threaded kernels, as compiled for one instruction set. csrc/ops shares them out.
#pragma once

#include <cstddef>
#include <cstdint>

namespace windlass {

constexpr int kGroup = 32;  // activations that share an int8 scale
constexpr int kHeadSizeUnit = 16;
constexpr int kMaxStreamTokens = 4;  // past this, tiles may beat streaming rows
constexpr int kMaxTileRows = 32;
constexpr int kMaxBlockTokens = 384;         // in one Product
constexpr int kMaxProductRows = 512;         // likewise
constexpr int kPackTokens = 16;              // packed together
constexpr size_t kWorkspaceBytes = 3 << 19;  // of a thread's own, which a kernel may overwrite

using Half = uint16_t;
struct ActivationKernels;
struct AttentionKernels;
struct FormatKernels;
struct RecurrentKernels;
struct TrellisKernels;

struct Matrix {
  const FormatKernels* format;
  const uint8_t* data;
  const int32_t* codebook;
  int rows;
  int columns;
  size_t row_bytes;
  bool may_round = false;  // whether a set that rounds may use `multiply_packed`
  // If several rows are stored and multiplied together, `data` stays at the start of them all, and
  // `lead` counts those that come before this matrix's.
  int band_rows = 1;
  int lead = 0;

  Matrix slice(int first_row, int count) const {
    Matrix part = *this;
    part.rows = count;
    if (band_rows > 1) {
      part.lead += first_row;
    } else {
      part.data += first_row * row_bytes;
    }
    return part;
  }
};

// out[token * stride + i] = weights[first_row + i] . inputs[token], for i below `rows`.
// With more than kMaxStreamTokens, i may run on to a multiple of kMaxTileRows.
struct Product {
  int first_row;
  int rows;
  int rows_ahead;  // that follow these and are wanted next, and so are worth prefetching
  // Rows of floats, or what `quantise` wrote if the format is quantised. For `multiply_packed`,
  // the one pointer to what `pack` wrote.
  const void* const* inputs;
  int tokens;
  float* out;
  size_t stride;
  void* workspace;
};

// A layout of activations for `multiply_packed`.
struct Packing {
  size_t (*bytes)(int tokens, int columns);
  // Packs kPackTokens of a block's tokens, or those that are left, from the one numbered
  // `first`. `rows` starts at that one.
  void (*pack)(const float* const* rows, int first, int tokens, int columns, void* out);
};

struct FormatKernels {
  const char* name;
  int block_weights;
  int block_bytes;
  int codebook_entries;
  bool quantised;  // integer levels, and not floats
  void (*multiply)(const Matrix&, const Product&);
  void (*dequantise)(const Matrix&, int row, float* out);
  // For many tokens, in a set that rounds. It rounds the weights too, and may be missing.
  void (*multiply_packed)(const Matrix&, const Product&) = nullptr;
  const Packing* packing = nullptr;
};

struct KernelSet {
  const char* name;
  const FormatKernels* formats;
  int format_count;
  size_t (*quantised_bytes)(int columns);
  void (*quantise)(const float* x, int columns, void* out);
  void (*rms_norm)(const float* x, const float* weight, float eps, int size, float* out);
  void (*swiglu)(const float* gate, const float* up, int size, float* out);
  void (*scale_into)(const float* x, float scale, bool accumulate, int size, float* out);
  void (*rotate)(float* head, const float* rotation, int pairs, bool interleaved);
  const ActivationKernels* activation;
  const AttentionKernels* attention;
  const RecurrentKernels* recurrent;
  const TrellisKernels* trellis;
  bool rounds;  // many tokens' products and attention, for speed
};

namespace plain {
// The second has AMX's tiles in software, so that any CPU can test what is built on them.
extern const KernelSet kKernels, kKernelsWithAmx;
}  // namespace plain
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx_vnni {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels, kKernelsWithAmx;
}
namespace avx512_bf16 {
extern const KernelSet kKernels;
}

}  // namespace windlass
