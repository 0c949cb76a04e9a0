// The CPU as one device: a pool, the kernels of one instruction set, and working memory.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "csrc/kernel_set.h"
#include "csrc/ops/notes.h"
#include "csrc/pool.h"
#include "platform/platform.h"

namespace windlass {

// Steps of up to this many tokens round each one as they would alone.
constexpr int kSmallStep = 8;

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int unit) { return divide_up(a, unit) * unit; }

// Those that this CPU can run, best first.
std::vector<const KernelSet*> usable_kernel_sets();

// Memory that grows to the largest request, and keeps nothing when it does.
class Scratch {
 public:
  template <class T>
  T* take(size_t count) {
    if (count * sizeof(T) > memory_.size()) {
      memory_ = platform::Memory();
      memory_ = platform::Memory(count * sizeof(T) * 5 / 4, platform::Pages::kLarge);
    }
    return reinterpret_cast<T*>(memory_.data());
  }

 private:
  platform::Memory memory_;
};

struct Processor {
  // Floats in each of a thread's two blocks of results, besides the padding of rows.
  static constexpr int kBlockFloats = 1 << 17;

  Processor(int threads, const std::vector<int>& processors, std::string_view instruction_set,
            int pools = 1);

  // Throws unless the bytes are exactly such a matrix.
  Matrix matrix(std::string_view format, const uint8_t* data, size_t bytes, int rows, int columns,
                const int32_t* codebook, size_t codebook_entries) const;

  float* block(int thread, int which) const {
    return reinterpret_cast<float*>(own_memory(thread) + which * kBlockBytes);
  }
  void* workspace(int thread) const { return own_memory(thread) + 2 * kBlockBytes; }

  // Fewer tokens are as quick without, and then round as they do on a GPU.
  bool packs(const Matrix& matrix, int tokens) const {
    return kernels.rounds && matrix.may_round && matrix.format->packing && tokens > kSmallStep;
  }

  // Touches the fresh memory of matrices, so that each team's rows come to lie on its NUMA node.
  void place_pages(std::span<const std::span<uint8_t>> matrices);

  void run(std::initializer_list<Stage> stages) { pool.run(stages, notes.bytes()); }

  // Calls work(row) for each row, in tasks large enough to be worth handing over.
  template <class Work>
  void each_row(int rows, int width, const Work& work) {
    const int step = std::max(1, 4096 / std::max(1, width));
    pool.run(divide_up(rows, step), [&](int task, int) {
      for (int row = task * step; row < std::min(rows, (task + 1) * step); ++row) work(row);
    });
  }

  const KernelSet& kernels;
  Pool pool;
  Notes notes;
  Scratch inputs, inner_inputs, intermediate, products, partials;

 private:
  static constexpr size_t kThreadBytes = 4 << 20, kBlockBytes = 5 << 17;
  static_assert(sizeof(float) * (kBlockFloats + 16 * kMaxBlockTokens) <= kBlockBytes &&
                2 * kBlockBytes + kWorkspaceBytes <= kThreadBytes);

  std::byte* own_memory(int thread) const { return thread_memory_.data() + thread * kThreadBytes; }

  platform::Memory thread_memory_;
};

}  // namespace windlass
