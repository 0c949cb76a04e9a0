#include "csrc/expert_service.h"

#include <algorithm>
#include <utility>

#include "csrc/paging/pager.h"

namespace windlass {
namespace {

size_t table_bytes(int rows, int width) {
  constexpr size_t kLine = ExpertService::kHeaderBytes;
  require(rows > 0 && width > 0, "the expert service's sizes must be positive");
  return (sizeof(float) * rows * width + kLine - 1) / kLine * kLine;
}

template <class T>
const T* field(const std::byte* slot, size_t offset) {
  return reinterpret_cast<const T*>(slot + offset);
}

// For the words of a header that the GPU may be writing.
uint64_t read_live(const uint64_t& word) {
  return reinterpret_cast<const std::atomic<uint64_t>&>(word).load(std::memory_order_acquire);
}

}  // namespace

ExpertService::ExpertService(Processor& cpu, int hidden, int inner, int top_k, int step_tokens)
    : experts_at(kHeaderBytes),
      weights_at(experts_at + table_bytes(step_tokens, top_k)),
      rows_at(weights_at + table_bytes(step_tokens, top_k)),
      inner_at(rows_at + table_bytes(step_tokens, hidden)),
      slot_bytes(inner_at + table_bytes(step_tokens, inner)),
      memory(Mailbox::bytes_for(2, slot_bytes)),
      mailbox(memory, 2, slot_bytes),
      cpu_(cpu),
      hidden_(hidden),
      inner_(inner),
      top_k_(top_k),
      step_tokens_(step_tokens),
      deferred_sums_(size_t(step_tokens) * hidden),
      rows_(deferred_sums_.size()),
      choices_(size_t(step_tokens) * top_k) {}

int ExpertService::add_layer(const ExpertBank& bank) {
  require(bank.size() == 0 || bank[0].gate.rows == inner_, "a service's experts have one width");
  layers_.push_back(&bank);
  return static_cast<int>(layers_.size()) - 1;
}

int ExpertService::serve(int rounds, std::chrono::nanoseconds patience, const Notice& on_request) {
  int served = 0;
  while (served < rounds) {
    if (const std::byte* slot = std::exchange(unfinished_, nullptr)) {
      const Request& request = *field<Request>(slot, 0);
      std::ranges::fill(deferred_sums_, 0.0f);
      run_choices(request, slot, top_k_ - request.deferred, top_k_, deferred_sums_.data());
    }
    const uint64_t answered = mailbox.posted(kCpu);
    if (!mailbox.await(kGpu, answered + 1, patience)) break;
    // The GPU waits for every round that holds a request, so only its latest can be one.
    const uint64_t round = mailbox.posted(kGpu);
    std::byte* slot = mailbox.slot(kGpu, round);
    if (read_live(field<Request>(slot, 0)->round) == round) {
      answer(slot, mailbox.slot(kCpu, round), on_request);
    }
    mailbox.post(kCpu, round);
    served += static_cast<int>(round - answered);
  }
  return served;
}

void ExpertService::answer(std::byte* slot, std::byte* reply, const Notice& on_request) {
  const Request& request = *field<Request>(slot, 0);
  require(request.layer >= 0 && request.layer < std::ssize(layers_) && request.tokens >= 0 &&
              request.tokens <= step_tokens_ && request.deferred >= 0 && request.deferred <= top_k_,
          "the GPU posted a request that names no known layer or size");
  const auto started = std::chrono::steady_clock::now();
  if (on_request) on_request(slot - memory.data());
  float* sums = reinterpret_cast<float*>(reply + rows_at);
  if (request.collects) {
    std::copy_n(deferred_sums_.data(), request.tokens * hidden_, sums);
  } else {
    std::fill_n(sums, request.tokens * hidden_, 0.0f);
  }
  if (request.split_expert >= 0) {
    run_split(request, slot, reinterpret_cast<float*>(reply + inner_at));
  }
  run_choices(request, slot, 0, top_k_ - request.deferred, sums);
  if (request.deferred) unfinished_ = slot;
  *reinterpret_cast<int32_t*>(reply) = read_live(request.fetched) == request.round;
  busy_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

void ExpertService::run_split(const Request& request, const std::byte* slot, float* out) {
  const ExpertBank& bank = *layers_[request.layer];
  const int place = bank.place_of(request.split_expert), first = request.split_row;
  require(place >= 0 && first >= 0 && first < inner_, "the GPU split an expert that is not here");
  int count = 0;
  for (int pair = 0; pair < request.tokens * top_k_; ++pair) {
    if (field<int32_t>(slot, experts_at)[pair] != request.split_expert) continue;
    require(count < request.tokens, "a token chose one expert twice");
    const float* row = field<float>(slot, rows_at) + pair / top_k_ * hidden_;
    std::copy_n(row, hidden_, &rows_[count++ * hidden_]);
  }
  const int rows = inner_ - first;
  gated(cpu_, {rows_.data(), count, hidden_}, bank[place].slice(first, rows), {out, count, rows});
}

void ExpertService::run_choices(const Request& request, const std::byte* slot, int first, int stop,
                                float* sums) {
  const int tokens = request.tokens;
  bool any = false;
  for (int pair = 0; pair < tokens * top_k_; ++pair) {
    const int expert = field<int32_t>(slot, experts_at)[pair], choice = pair % top_k_;
    const bool wanted = choice >= first && choice < stop && expert != request.split_expert;
    choices_[pair] = wanted ? expert : -1;
    any |= choices_[pair] != -1;
  }
  if (!any) return;
  mix_any_experts(cpu_, {field<float>(slot, rows_at), tokens, hidden_}, *layers_[request.layer],
                  {choices_.data(), tokens, top_k_},
                  {field<float>(slot, weights_at), tokens, top_k_}, request.scale,
                  {sums, tokens, hidden_});
}

}  // namespace windlass
