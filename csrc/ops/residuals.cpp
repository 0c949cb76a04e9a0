#include "csrc/ops/residuals.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "csrc/recurrent_kernels.h"

namespace windlass {
namespace {

constexpr int kMostStreams = 8;
// Columns that are worked on at a time, so that they stay in the level-1 cache.
constexpr int kPiece = 512;
constexpr float kZeros[kPiece]{};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

int count_streams(Input streams, int hidden) {
  require(hidden > 0 && hidden % kGroup == 0 && streams.width % hidden == 0 &&
              streams.width / hidden <= kMostStreams,
          "a residual must be up to 8 streams, each a multiple of 32 wide");
  return streams.width / hidden;
}

void require_start(const LayerStart& start, int tokens) {
  require(start.input.count == tokens && start.result.is(tokens, start.input.width) &&
              start.shares.count == tokens,
          "a layer's buffers must match the streams");
}

void begin_result(const LayerStart& start, int row) {
  if (start.echo) {
    std::copy_n(start.input[row], start.input.width, start.result[row]);
  } else {
    std::fill_n(start.result[row], start.result.width, 0.0f);
  }
}

// Logits become a matrix whose rows and columns each sum to about 1.
void balance(float* matrix, const HyperMix& mix) {
  const int n = mix.streams;
  const auto normalise = [&](int between, int along, float eps) {
    for (int line = 0; line < n; ++line) {
      float sum = 0;
      for (int i = 0; i < n; ++i) sum += matrix[line * between + i * along];
      for (int i = 0; i < n; ++i) matrix[line * between + i * along] /= sum + eps;
    }
  };
  for (float* row = matrix; row < matrix + n * n; row += n) {
    const float peak = *std::max_element(row, row + n);
    for (float& value : std::span(row, n)) value = std::exp(value - peak);
  }
  normalise(n, 1, 0);
  for (float& value : std::span(matrix, n * n)) value += mix.eps;
  for (int round = 0; round < mix.rounds; ++round) {
    if (round) normalise(n, 1, mix.eps);
    normalise(1, n, mix.eps);
  }
}

float dot(const float* a, const float* b, int size) {
  float sums[kGroup]{};
  for (int i = 0; i < size; i += kGroup) {
    for (int lane = 0; lane < kGroup; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  return std::accumulate(sums, sums + kGroup, 0.0f);
}

}  // namespace

void norm_runs(Processor& cpu, Input x, int runs, Vector weight, float eps, Output out) {
  require(runs > 0 && x.width % (runs * kGroup) == 0 && out.is(x.count, x.width) &&
              std::ssize(weight) == x.width,
          "a norm's runs must be equal, and a multiple of 32");
  const int size = x.width / runs;
  cpu.each_row(x.count, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += size) {
      cpu.kernels.rms_norm(x[row] + at, &weight[at], eps, size, out[row] + at);
    }
  });
}

void take_columns(Processor& cpu, Input x, int first, float silu_scale, Output out) {
  require(
      out.count == x.count && first >= 0 && out.width <= x.width - first && out.width % kGroup == 0,
      "the columns must exist, and be a multiple of 32");
  const RecurrentKernels& kernels = *cpu.kernels.recurrent;
  cpu.each_row(x.count, out.width, [&](int row) {
    cpu.kernels.scale_into(x[row] + first, silu_scale ? silu_scale : 1, false, out.width, out[row]);
    if (silu_scale) kernels.sigmoid_gate(out[row], false, out.width, out[row]);
  });
}

void blend(Processor& cpu, Output normed, Input gates, Input logits, const LayerStart& start) {
  const int hidden = start.input.width, count = count_streams(normed, hidden);
  const int shares = start.shares.width;
  require_start(start, normed.count);
  require(gates.is(normed.count, normed.width) && logits.count == normed.count &&
              shares <= logits.width,
          "gates must match the streams");
  const RecurrentKernels& kernels = *cpu.kernels.recurrent;
  cpu.each_row(normed.count, normed.width, [&](int row) {
    for (int at = 0; at < normed.width; at += hidden) {
      kernels.sigmoid_gate(gates[row] + at, false, hidden, normed[row] + at);
      cpu.kernels.scale_into(normed[row] + at, 1.0f / count, at > 0, hidden, start.input[row]);
    }
    for (int i = 0; i < shares; ++i) {
      start.shares[row][i] = 2 * sigmoid(logits[row][logits.width - shares + i] / count);
    }
    begin_result(start, row);
  });
}

void collapse(Processor& cpu, Input streams, Input logits, const HyperMix& mix,
              const LayerStart& start) {
  const int hidden = start.input.width, count = count_streams(streams, hidden);
  const int shares = start.shares.width;
  require_start(start, streams.count);
  require(count == mix.streams && std::ssize(mix.norm) == hidden &&
              logits.is(streams.count, static_cast<int>(mix.bias.size())) &&
              (shares == 0 || shares == count + count * count) &&
              (logits.width ? logits.width == count + shares : shares == 0) &&
              std::ssize(mix.scales) >= (shares ? 3 : logits.width > 0),
          "a hyper-connection's weights must match the streams");
  cpu.each_row(streams.count, streams.width, [&](int row) {
    const auto logit = [&](int i, int kind) {
      return logits[row][i] * mix.scales[kind] + mix.bias[i];
    };
    float* input = start.input[row];
    for (int i = 0; i < count; ++i) {
      const float weight = logits.width ? sigmoid(logit(i, 0)) + mix.eps : 1.0f / count;
      cpu.kernels.scale_into(streams[row] + i * hidden, weight, i > 0, hidden, input);
    }
    cpu.kernels.rms_norm(input, mix.norm.data(), mix.norm_eps, hidden, input);
    for (int i = 0; i < shares; ++i) {
      start.shares[row][i] = i < count ? 2 * sigmoid(logit(count + i, 1)) : logit(count + i, 2);
    }
    if (shares) balance(start.shares[row] + count, mix);
    begin_result(start, row);
  });
}

void spread(Processor& cpu, Input result, Input shares, Output streams) {
  const int hidden = result.width, count = count_streams(streams, hidden);
  const bool mixes = shares.width > count;
  require(result.count == streams.count &&
              shares.is(streams.count, mixes ? count + count * count : count),
          "shares must match the streams");
  cpu.each_row(streams.count, streams.width, [&](int row) {
    float before[kMostStreams][kPiece];
    for (int first = 0; first < hidden; first += kPiece) {
      const int size = std::min(kPiece, hidden - first);
      const auto piece = [&](int stream) { return streams[row] + stream * hidden + first; };
      for (int from = 0; mixes && from < count; ++from)
        std::copy_n(piece(from), size, before[from]);
      for (int to = 0; to < count; ++to) {
        cpu.kernels.scale_into(result[row] + first, shares[row][to], !mixes, size, piece(to));
        for (int from = 0; mixes && from < count; ++from) {
          const float share = shares[row][count + from * count + to];
          cpu.kernels.scale_into(before[from], share, true, size, piece(to));
        }
      }
    }
  });
}

void add_ngrams(Processor& cpu, Input projected, const NgramWeights& weights, Output states,
                Rows<const int32_t> table, Output mixed, Output streams) {
  const int tokens = streams.count, width = streams.width, hidden = projected.width - width;
  const int count = count_streams(streams, hidden);
  const int taps = static_cast<int>(weights.convolution.size() / std::max(width, 1));
  const int history = (taps - 1) * weights.dilation;
  require(projected.count == tokens && mixed.is(tokens, width) && taps >= 1 && taps <= kMostTaps &&
              weights.dilation >= 1 && states.width == int64_t{history} * width &&
              hidden <= Processor::kBlockFloats && std::ssize(weights.key_norm) == width &&
              std::ssize(weights.query_norm) == width && std::ssize(weights.value_norm) == width,
          "the n-gram buffers must match their weights");
  const std::vector<StatePass> passes = read_passes(table, tokens, states.count);
  const RecurrentKernels& kernels = *cpu.kernels.recurrent;

  cpu.pool.run(tokens * count, [&](int task, int thread) {
    const int token = task / count, at = task % count * hidden;
    float *key = cpu.block(thread, 0), *own = mixed[token] + at, *stream = streams[token] + at;
    cpu.kernels.rms_norm(projected[token] + at, &weights.key_norm[at], weights.eps, hidden, key);
    cpu.kernels.rms_norm(stream, &weights.query_norm[at], weights.eps, hidden, own);
    const float score = dot(key, own, hidden) / std::sqrt(float(hidden));
    const float root = std::copysign(std::sqrt(std::max(std::abs(score), 1e-6f)), score);
    cpu.kernels.scale_into(projected[token] + width, sigmoid(score ? root : 0), false, hidden, own);
    cpu.kernels.scale_into(own, 1, true, hidden, stream);
    cpu.kernels.rms_norm(own, &weights.value_norm[at], weights.eps, hidden, own);
  });
  // A slot holds the convolution's last inputs, oldest first.
  cpu.each_row(tokens, width, [&](int token) {
    const StatePass& pass = pass_of(passes, token);
    for (int first = 0; first < width; first += kPiece) {
      const int size = std::min(kPiece, width - first);
      const auto input = [&](int row) -> const float* {
        if (row >= pass.first) return mixed[row] + first;
        if (pass.source < 0) return kZeros;
        return states[pass.source] + (row - pass.first + history) * width + first;
      };
      const float* inputs[kMostTaps];
      float sum[kPiece];
      for (int tap = 0; tap < taps; ++tap) {
        inputs[tap] = input(token - history + tap * weights.dilation);
      }
      kernels.convolve(inputs, &weights.convolution[first], taps, width, size, false, sum);
      cpu.kernels.scale_into(sum, 1, true, size, streams[token] + first);
      if (token + 1 != pass.stop && token + 1 != pass.cut) continue;
      float* kept = states[token + 1 == pass.stop ? pass.target : pass.spare] + first;
      for (int i = 0; i < history; ++i) {
        std::copy_n(input(token + 1 - history + i), size, kept + i * width);
      }
    }
  });
}

void gather_rows(Processor& cpu, std::span<const platform::FileMapping* const> files,
                 std::span<const int32_t> which, std::span<const int64_t> offsets,
                 Rows<uint8_t> out) {
  require(std::ssize(which) == out.count && std::ssize(offsets) == out.count,
          "each row needs a file and an offset");
  for (int i = 0; i < out.count; ++i) {
    require(size_t(which[i]) < files.size() && files[which[i]], "a row's file does not exist");
    const size_t size = files[which[i]]->size(), offset = offsets[i];
    require(offset <= size && size_t(out.width) <= size - offset, "a row lies outside its file");
  }
  // Asking first lets the disk fetch many rows at once. A fault would fetch their neighbours too.
  constexpr int kAsked = 64;
  cpu.pool.run(divide_up(out.count, kAsked), [&](int task, int) {
    const int first = task * kAsked, stop = std::min(first + kAsked, out.count);
    for (int i = first; i < stop; ++i) files[which[i]]->prefetch(offsets[i], out.width);
    for (int i = first; i < stop; ++i) {
      std::memcpy(out[i], files[which[i]]->view(offsets[i], out.width).data(), out.width);
    }
  });
}

}  // namespace windlass
