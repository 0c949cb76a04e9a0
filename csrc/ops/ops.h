// The ops of engine/kernels/ops.py, shared out over the pool. Each throws std::invalid_argument
// for shapes or indices that do not fit. No result depends on the number of threads or pools.
#pragma once

#include <array>
#include <span>
#include <stdexcept>
#include <vector>

#include "csrc/activation_kernels.h"
#include "csrc/mailbox.h"
#include "csrc/ops/processor.h"

namespace windlass {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// A two-dimensional array.
template <class T>
struct Rows {
  T* data;
  int count;
  int width;
  int stride = width;

  T* operator[](int row) const { return data + size_t(row) * stride; }
  operator Rows<const T>() const { return {data, count, width, stride}; }
  Rows rows(int first, int size) const { return {(*this)[first], size, width, stride}; }
  Rows columns(int first, int size) const { return {data + first, count, size, stride}; }
  bool is(int rows, int columns) const { return count == rows && width == columns; }
};
using Input = Rows<const float>;
using Output = Rows<float>;
using Vector = std::span<const float>;

// Two matrices, and how their products are joined.
struct GatedPair {
  Matrix gate, up;
  Activation activation{};
  Vector gate_bias{}, up_bias{};  // both empty for none

  GatedPair slice(int first_row, int count) const {
    const auto part = [&](Vector bias) {
      return bias.empty() ? bias : bias.subspan(first_row, count);
    };
    return {gate.slice(first_row, count), up.slice(first_row, count), activation, part(gate_bias),
            part(up_bias)};
  }
};

struct Expert : GatedPair {
  Matrix down;
  Vector down_bias{};  // empty for none
  float scale = 1;
};

struct PagedLayer;

// Some of a layer's experts, which all have the same shapes and formats.
class ExpertBank {
 public:
  ExpertBank(int layer_size, std::span<const int> ids, std::vector<Expert> experts);
  int size() const { return static_cast<int>(experts_.size()); }
  const Expert& operator[](int place) const { return experts_[place]; }
  // -1 for an expert that is not here, and for -1.
  int place_of(int id) const;

  // Set if some are read on demand. The pager then moves their matrices: see mix_any_experts.
  PagedLayer* paged = nullptr;
  Expert& operator[](int place) { return experts_[place]; }

 private:
  std::vector<Expert> experts_;
  std::vector<int> places_;
};

struct Heads {
  int queries, kv, size;
  float scale;
  bool interleaved;
  Vector query_norm, key_norm;  // empty for none
  float eps;
  int window = 0;
  Vector sinks{};
  bool norms_values = false, keys_are_values = false;
  std::array<int, 2> cache_bits{16, 16};
};

struct LatentHeads {
  int queries, plain, rotated, value, latent;
  float scale;
  bool interleaved;
  Vector latent_norm;
  float eps;
  Matrix keys, values;
  std::array<int, 2> cache_bits{16, 16};
};

struct Gating {
  bool normalise;
  bool sigmoid = false;
  Vector bias{};  // empty for none
  int groups = 1, kept_groups = 1, group_leaders = 1;
  bool root_softplus = false;
};

struct Batch {
  std::span<const int32_t> index, sequence;
  Rows<const int32_t> page_table;
  Input rotation;
  Rows<const int32_t> selected{};
  int selected_group = 0;  // of the heads that read the selection, or 0 if they take no notice
};

void dequantise_rows(Processor&, const Matrix&, std::span<const int32_t> rows, float scale, Output);
void take_rows(Processor&, Input x, std::span<const int32_t> rows, Output);
void add(Processor&, Input x, Output);
void rms_norm(Processor&, Input x, Vector weight, float eps, Output);
// Overwrites `x`.
void add_normed(Processor&, Output x, Vector weight, float eps, float scale, Output);
void soft_cap(Processor&, Output x, float cap);
void linear(Processor&, Input x, std::span<const Matrix> weights, Vector bias, float scale,
            bool accumulate, Output);
void gated(Processor&, Input x, const GatedPair&, Output);
// `x` and `out` have a row for each token and head, and `weights` a multiple of 32 for each head.
void linear_by_head(Processor&, Input x, const Matrix& weights, int heads, Output);
// `kv` has a row for each page.
void attention(Processor&, Output qkv, const Heads&, Rows<Half> kv, const Batch&, Output);
void latent_attention(Processor&, Output queries, Output latents, const LatentHeads&, Rows<Half> kv,
                      const Batch&, Output);
void route(Processor&, Input logits, const Gating&, Rows<int32_t> experts, Output weights);
// Experts that the bank lacks are skipped.
void mix_experts(Processor&, Input x, const ExpertBank&, Rows<const int32_t> experts, Input weights,
                 float scale, Output);
// engine/kernels/exchange.py describes the payloads. Throws std::runtime_error if routings differ.
void all_reduce(Processor&, Mailbox&, int rank, std::span<const int32_t> routing,
                std::span<float> x);

}  // namespace windlass
