#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "csrc/convert/convert.h"
#include "csrc/convert/encoders.h"
#include "csrc/ops/processor.h"

namespace windlass::convert {
namespace {

template <class Row>
const Row& named(const Row* rows, int count, std::string_view name) {
  const Row* found =
      std::find_if(rows, rows + count, [&](const Row& row) { return name == row.name; });
  if (found == rows + count) throw std::invalid_argument("cannot convert " + std::string(name));
  return *found;
}

}  // namespace

bool recode(std::string_view from, std::span<const int32_t> codebook, Input data, size_t columns,
            std::string_view to, Output out) {
  static const KernelSet& kernels = *usable_kernel_sets().front();
  static const Encoder* encoders =
      platform::cpu_features().avx2 ? avx2::kEncoders : plain::kEncoders;
  const FormatKernels& source = named(kernels.formats, kernels.format_count, from);
  const Encoder& target = named(encoders, kEncoderCount, to);
  const size_t blocks = columns / target.block_weights;
  if (columns % source.block_weights || columns % target.block_weights || data.rows != out.rows ||
      data.columns != columns / source.block_weights * source.block_bytes ||
      out.columns != blocks * target.block_bytes ||
      codebook.size() != size_t(source.codebook_entries)) {
    throw std::invalid_argument("the arrays do not fit the formats");
  }
  const Matrix matrix{&source,        data.data,    codebook.data(),
                      int(data.rows), int(columns), data.stride};
  std::vector<float> weights(columns);
  for (size_t row = 0; row < data.rows; ++row) {
    source.dequantise(matrix, int(row), weights.data());
    if (!target.encode(weights.data(), blocks, out[row])) return false;
  }
  return true;
}

}  // namespace windlass::convert
