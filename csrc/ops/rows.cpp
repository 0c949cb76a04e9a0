// Ops that treat each row alone.
#include "csrc/ops/ops.h"

namespace windlass {
namespace {

void require_rows(std::span<const int32_t> rows, int count, int width, Output out) {
  require(out.is(static_cast<int>(rows.size()), width), "the output must fit the chosen rows");
  for (const int row : rows) require(row >= 0 && row < count, "a chosen row does not exist");
}

}  // namespace

void dequantise_rows(Processor& cpu, const Matrix& matrix, std::span<const int32_t> rows,
                     float scale, Output out) {
  require_rows(rows, matrix.rows, matrix.columns, out);
  cpu.each_row(out.count, out.width, [&](int i) {
    matrix.format->dequantise(matrix, rows[i], out[i]);
    for (float& value : std::span(out[i], out.width)) value *= scale;
  });
}

void take_rows(Processor& cpu, Input x, std::span<const int32_t> rows, Output out) {
  require_rows(rows, x.count, x.width, out);
  cpu.each_row(out.count, out.width, [&](int i) { std::copy_n(x[rows[i]], x.width, out[i]); });
}

void add(Processor& cpu, Input x, Output out) {
  require(out.is(x.count, x.width), "a sum's two sides must have the same shape");
  cpu.each_row(x.count, x.width,
               [&](int row) { cpu.kernels.scale_into(x[row], 1, true, x.width, out[row]); });
}

void rms_norm(Processor& cpu, Input x, Vector weight, float eps, Output out) {
  require(out.is(x.count, static_cast<int>(weight.size())) && out.width <= x.width &&
              out.width % kGroup == 0,
          "a norm's widths must match, and be a multiple of 32");
  cpu.each_row(x.count, x.width, [&](int row) {
    cpu.kernels.rms_norm(x[row], weight.data(), eps, out.width, out[row]);
  });
}

void add_normed(Processor& cpu, Output x, Vector weight, float eps, float scale, Output out) {
  require(out.is(x.count, x.width) && std::ssize(weight) == x.width && x.width % kGroup == 0,
          "a norm's widths must match, and be a multiple of 32");
  cpu.each_row(x.count, x.width, [&](int row) {
    cpu.kernels.rms_norm(x[row], weight.data(), eps, x.width, x[row]);
    cpu.kernels.scale_into(out[row], 1, true, x.width, x[row]);
    cpu.kernels.scale_into(x[row], scale, false, x.width, out[row]);
  });
}

void soft_cap(Processor& cpu, Output x, float cap) {
  constexpr int kRun = 8192;  // a row of logits is worth sharing out
  const int runs = divide_up(x.width, kRun);
  cpu.each_row(x.count * runs, std::min(x.width, kRun), [&](int task) {
    const int first = task % runs * kRun;
    cpu.kernels.activation->soft_cap(cap, std::min(kRun, x.width - first), x[task / runs] + first);
  });
}

}  // namespace windlass
