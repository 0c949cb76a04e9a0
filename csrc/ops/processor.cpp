#include "csrc/ops/processor.h"

#include <span>
#include <stdexcept>

#include "csrc/trellis_kernels.h"

namespace windlass {
namespace {

const KernelSet& kernel_set(std::string_view name) {
  if (name == plain::kKernelsWithAmx.name) return plain::kKernelsWithAmx;
  for (const KernelSet* set : usable_kernel_sets()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this CPU cannot run " + std::string(name));
}

}  // namespace

std::vector<const KernelSet*> usable_kernel_sets() {
  const platform::CpuFeatures cpu = platform::cpu_features();
  std::vector<const KernelSet*> sets;
  if (platform::request_amx()) sets.push_back(&avx512::kKernelsWithAmx);
  if (cpu.avx512_bf16) sets.push_back(&avx512_bf16::kKernels);
  if (cpu.avx2 && cpu.avx512_vnni) sets.push_back(&avx512::kKernels);
  if (cpu.avx2 && cpu.avx_vnni) sets.push_back(&avx_vnni::kKernels);
  if (cpu.avx2) sets.push_back(&avx2::kKernels);
  sets.push_back(&plain::kKernels);
  return sets;
}

Processor::Processor(int threads, const std::vector<int>& processors,
                     std::string_view instruction_set, int pools)
    : kernels(kernel_set(instruction_set)),
      pool(threads, processors, pools),
      thread_memory_(kThreadBytes * threads, platform::Pages::kLarge) {}

Matrix Processor::matrix(std::string_view format, const uint8_t* data, size_t bytes, int rows,
                         int columns, const int32_t* codebook, size_t codebook_entries) const {
  for (const FormatKernels& row : std::span(kernels.formats, kernels.format_count)) {
    if (format != row.name) continue;
    const size_t row_bytes = size_t(columns / row.block_weights) * row.block_bytes;
    if (rows < 1 || columns < 1 || columns % row.block_weights || bytes != rows * row_bytes ||
        codebook_entries != size_t(row.codebook_entries)) {
      throw std::invalid_argument("the data do not fit the matrix's shape and format");
    }
    // Small matrices of floats are not worth the loss of precision.
    const bool may_round = row.quantised || (format != "F32" && rows >= 512);
    return {&row, data, codebook, rows, columns, row_bytes, may_round};
  }
  for (const FormatKernels& row : kernels.trellis->formats) {
    if (format != row.name) continue;
    const size_t blocks = divide_up(columns, kTrellisBlock);
    const size_t row_bytes = sizeof(Half) + blocks * row.block_bytes;
    const size_t size = sizeof(Half) * blocks + divide_up(rows, kTrellisBlock) * row_bytes;
    if (rows < 1 || columns < 1 || bytes != size * kTrellisBlock) {
      throw std::invalid_argument("the data do not fit the matrix's shape and format");
    }
    return {&row, data, nullptr, rows, columns, row_bytes, false, kTrellisBlock};
  }
  throw std::invalid_argument("no CPU decoder for " + std::string(format));
}

void Processor::place_pages(std::span<const std::span<uint8_t>> matrices) {
  constexpr size_t kPage = 4096;
  const int teams = pool.teams(), count = static_cast<int>(matrices.size());
  if (teams == 1) return;
  const auto touch = [&](Claim claim) {
    const std::span<uint8_t> bytes = matrices[claim.task % count];
    const auto edge = [&](int team) { return bytes.size() * team / teams; };
    for (size_t at = edge(claim.task / count); at < edge(claim.task / count + 1); at += kPage) {
      volatile uint8_t& byte = bytes[at];
      byte = 0;
    }
  };
  for (const auto bytes : matrices) platform::avoid_large_pages(std::as_bytes(bytes));
  Stage stage(teams * count, touch);
  stage.stays_in_team = true;
  pool.run({stage});
}

}  // namespace windlass
