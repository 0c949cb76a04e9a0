// Every instruction set on several threads against the plain one on a single thread. Buffers have
// their exact sizes, for the sanitizers; tests/kernels has the independent references.
#include "csrc/ops/ops.h"

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <list>
#include <numeric>
#include <random>

#include "csrc/attention_kernels.h"
#include "csrc/expert_service.h"

using namespace windlass;
using Values = std::vector<float>;

namespace {

// The same seed gives the same inputs on any processor.
struct Inputs {
  Processor& cpu;
  std::mt19937 random{1};
  std::list<std::vector<uint8_t>> weights{};
  std::vector<int32_t> codebook = std::vector<int32_t>(4 + 3072);  // a grid of zeros

  Values values(size_t count) {
    Values result(count);
    for (float& value : result) value = static_cast<int>(random() % 2001 - 1000) / 1000.0f;
    return result;
  }

  Matrix matrix(int format_index, int rows, int columns) {
    const FormatKernels& format = cpu.kernels.formats[format_index];
    // Values of the size that the format's own have.
    const bool wide = std::string_view(format.name).starts_with("IQ4");
    std::fill_n(codebook.begin(), 4, wide ? 0x6025E681 : 0x0201000C);
    auto& bytes = weights.emplace_back(rows * columns / format.block_weights * format.block_bytes);
    // Odd bytes hold the exponents of every float and scale, which this keeps modest.
    const int exponent =
        format.name == std::string_view("F16") || format.block_weights > 1 ? 0x18 : 0x3C;
    for (size_t i = 0; i < bytes.size(); ++i)
      bytes[i] = i % 2 ? (random() & 0x81) | exponent : random();
    if (format.name == std::string_view("MXFP4")) {
      for (size_t i = 0; i < bytes.size(); i += format.block_bytes) bytes[i] = 120;
    }
    if (format.name == std::string_view("F8_128")) {
      for (size_t i = 3; i < bytes.size(); i += format.block_bytes) bytes[i] = 0x3C;
    }
    if (format.name == std::string_view("Q4_512")) {
      for (size_t i = 0; i < bytes.size(); i += format.block_bytes)
        std::copy_n("\x55\x18", 2, &bytes[i]);
    }
    return cpu.matrix(format.name, bytes.data(), bytes.size(), rows, columns, codebook.data(),
                      format.codebook_entries);
  }

  ExpertBank bank(int format_index, int experts) {
    std::vector<Expert> list;
    for (int i = 0; i < experts; ++i) {
      list.push_back({{matrix(format_index, 96, 64), matrix(format_index, 96, 64)},
                      matrix(format_index, 64, 96)});
    }
    std::vector<int> ids(experts);
    std::iota(ids.begin(), ids.end(), 0);
    return ExpertBank(experts, ids, list);
  }
};

constexpr int kQ4_0 = 4;

template <class Compute>
void check_all_agree(const Compute& compute) {
  Processor plain(1, {}, "plain");
  const Values expected = compute(Inputs{plain});
  std::vector<const KernelSet*> sets = usable_kernel_sets();
  sets.push_back(&plain::kKernelsWithAmx);
  for (const KernelSet* set : sets) {
    Processor cpu(3, {}, set->name, 2);
    const Values result = compute(Inputs{cpu});
    double error = 0, size = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(result[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    INFO(std::string(set->name));
    CHECK(std::sqrt(error / size) < (set->rounds ? 2e-2 : 2e-3));
  }
}

}  // namespace

TEST_CASE("products") {
  for (int format = 0; format < plain::kKernels.format_count; ++format) {
    for (const int tokens : {1, 3, 11}) {
      CAPTURE(format);
      check_all_agree([&](Inputs in) {
        const int rows = 37,
                  columns = 3 * std::max(32, plain::kKernels.formats[format].block_weights);
        const Matrix matrix = in.matrix(format, rows, columns);
        Values x = in.values(tokens * columns), out(tokens * rows);
        linear(in.cpu, {x.data(), tokens, columns}, {&matrix, 1}, {}, 1, false,
               {out.data(), tokens, rows});
        return out;
      });
    }
  }
}

TEST_CASE("attention, in prefill and then split over positions") {
  check_all_agree([](Inputs in) {
    constexpr int kSize = 32, kPages = 5, kPageWidth = 2 * 2 * kPageTokens * kSize;
    const Values norm = in.values(kSize);
    const Heads heads{4, 2, kSize, 0.3f, false, norm, norm, 1e-6f};
    const std::vector<int32_t> pages{3, 0, 4, 1, 2};
    std::vector<Half> kv(kPages * kPageWidth);
    Values all;
    for (int done = 0; const int tokens : {270, 3, 1}) {
      std::vector<int32_t> index(tokens), sequence(tokens);
      for (int32_t& each : index) each = done++;
      Values qkv = in.values(tokens * 8 * kSize), rotation = in.values(tokens * kSize),
             out(tokens * 4 * kSize);
      attention(in.cpu, {qkv.data(), tokens, 8 * kSize}, heads, {kv.data(), kPages, kPageWidth},
                {index, sequence, {pages.data(), 1, kPages}, {rotation.data(), tokens, kSize}},
                {out.data(), tokens, 4 * kSize});
      all.insert(all.end(), out.begin(), out.end());
    }
    return all;
  });
}

TEST_CASE("latent attention, expanded and then absorbed") {
  check_all_agree([](Inputs in) {
    constexpr int kHeads = 2, kSize = 32, kLatent = 128, kRow = kLatent + kSize, kPages = 3;
    const Values norm = in.values(kLatent);
    const LatentHeads heads{kHeads,
                            kSize,
                            kSize,
                            kSize,
                            kLatent,
                            0.3f,
                            true,
                            norm,
                            1e-6f,
                            in.matrix(kQ4_0, kHeads * kLatent, kSize),
                            in.matrix(kQ4_0, kHeads * kSize, kLatent)};
    const std::vector<int32_t> pages{2, 0, 1};
    std::vector<Half> kv(kPages * kPageTokens * kRow);
    Values all;
    for (int done = 0; const int tokens : {110, 17, 2}) {
      std::vector<int32_t> index(tokens), sequence(tokens);
      for (int32_t& each : index) each = done++;
      Values queries = in.values(tokens * kHeads * 2 * kSize), latents = in.values(tokens * kRow),
             rotation = in.values(tokens * kSize), out(tokens * kHeads * kSize);
      latent_attention(
          in.cpu, {queries.data(), tokens, kHeads * 2 * kSize}, {latents.data(), tokens, kRow},
          heads, {kv.data(), kPages, kPageTokens * kRow},
          {index, sequence, {pages.data(), 1, kPages}, {rotation.data(), tokens, kSize}},
          {out.data(), tokens, kHeads * kSize});
      all.insert(all.end(), out.begin(), out.end());
    }
    return all;
  });
}

TEST_CASE("routing and experts") {
  for (const int tokens : {1, 30}) {
    check_all_agree([&](Inputs in) {
      const ExpertBank bank = in.bank(kQ4_0, 4);
      Values x = in.values(tokens * 64), logits = in.values(tokens * 4), weights(tokens * 2),
             out(tokens * 64);
      std::vector<int32_t> experts(tokens * 2);
      route(in.cpu, {logits.data(), tokens, 4}, {true}, {experts.data(), tokens, 2},
            {weights.data(), tokens, 2});
      mix_experts(in.cpu, {x.data(), tokens, 64}, bank, {experts.data(), tokens, 2},
                  {weights.data(), tokens, 2}, 1, {out.data(), tokens, 64});
      return out;
    });
  }
}

TEST_CASE("the expert service answers each request, and refuses a senseless one") {
  using namespace std::chrono_literals;
  Processor cpu(2, {}, usable_kernel_sets()[0]->name);
  Inputs in{cpu};
  const ExpertBank bank = in.bank(kQ4_0, 4);
  ExpertService service(cpu, 64, bank[0].gate.rows, 2, 1);
  const int layer = service.add_layer(bank);
  const Values x = in.values(64), weights{0.25f, 0.75f};
  const auto request = [&](uint64_t round, int named_layer, const int32_t* experts) {
    std::byte* slot = service.mailbox.slot(ExpertService::kGpu, round);
    *reinterpret_cast<ExpertService::Request*>(slot) = {round, 0, named_layer, 1, 0, 0, -1, 0, 1};
    std::copy_n(experts, 2, reinterpret_cast<int32_t*>(slot + service.experts_at));
    std::ranges::copy(weights, reinterpret_cast<float*>(slot + service.weights_at));
    std::ranges::copy(x, reinterpret_cast<float*>(slot + service.rows_at));
    service.mailbox.post(ExpertService::kGpu, round);
  };

  uint64_t round = 0;
  const int32_t choices[][2] = {{0, 3}, {-1, 2}, {-1, -1}};
  for (const int32_t* experts : choices) {
    request(++round, layer, experts);
    CHECK(service.serve(2, 1ms) == 1);
    CHECK(service.mailbox.posted(ExpertService::kCpu) == round);
    Values expected(64);
    mix_experts(cpu, {x.data(), 1, 64}, bank, {experts, 1, 2}, {weights.data(), 1, 2}, 1,
                {expected.data(), 1, 64});
    const auto* reply = reinterpret_cast<float*>(service.mailbox.slot(ExpertService::kCpu, round) +
                                                 service.rows_at);
    CHECK(Values(reply, reply + 64) == expected);
  }
  request(++round, layer + 1, choices[0]);
  CHECK_THROWS(service.serve(1, 1ms));
}
