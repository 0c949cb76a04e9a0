// Runs the experts that a GPU asks for. engine/kernels/host_experts.py describes the payloads.
#pragma once

#include <functional>

#include "csrc/mailbox.h"
#include "csrc/ops/ops.h"

namespace windlass {

class ExpertService {
 public:
  static constexpr int kGpu = 0, kCpu = 1;
  static constexpr size_t kHeaderBytes = 128;

  struct Request {
    uint64_t round;
    uint64_t fetched;
    int32_t layer, tokens, deferred, collects, split_expert, split_row;
    float scale;
  };

  // Called before a request is answered, with its slot's offset in `memory`. It may use the pool.
  using Notice = std::function<void(size_t)>;

  ExpertService(Processor& cpu, int hidden, int inner, int top_k, int step_tokens);

  // The bank must outlive the service.
  int add_layer(const ExpertBank& bank);
  // Follows the GPU for `rounds` rounds, waiting at most `patience` for each. Returns how many.
  int serve(int rounds, std::chrono::nanoseconds patience, const Notice& on_request = {});

  const size_t experts_at, weights_at, rows_at, inner_at;
  const size_t slot_bytes;
  const platform::SharedMemory memory;
  Mailbox mailbox;
  double busy_seconds = 0;  // spent on answers

 private:
  void answer(std::byte* slot, std::byte* reply, const Notice&);
  void run_split(const Request&, const std::byte* slot, float* out);
  void run_choices(const Request&, const std::byte* slot, int first, int stop, float* sums);

  Processor& cpu_;
  int hidden_, inner_, top_k_, step_tokens_;
  std::vector<const ExpertBank*> layers_;
  // The slot of an answered request whose deferred experts have not run yet.
  const std::byte* unfinished_ = nullptr;
  std::vector<float> deferred_sums_, rows_;
  std::vector<int32_t> choices_;
};

}  // namespace windlass
