#include "csrc/ops/recurrent.h"

#include <cmath>

#include "csrc/recurrent_kernels.h"

namespace windlass {
namespace {

constexpr int kMostSize = 128;
constexpr float kZeros[kMostSize * kStripColumns]{};

const RecurrentKernels& kernels_of(const Processor& cpu) { return *cpu.kernels.recurrent; }

// A slot holds the convolution's last inputs, oldest first, and then every head's strips.
struct DeltaStep {
  Processor& cpu;
  const DeltaInputs& in;
  const DeltaHeads& heads;
  Output states, mixed, out;
  const RecurrentKernels& kernels = kernels_of(cpu);
  const int size = heads.size, parts = 2 * heads.keys + heads.values, channels = parts * size;
  const int taps = static_cast<int>(heads.convolution.size()) / channels;
  const int history = (taps - 1) * channels, strips = size / kStripColumns;
  const int decays = heads.least_decay ? size : 1;  // of a head

  // A row before the pass's first comes from its state.
  const float* input(const StatePass& pass, int row, int column) const {
    if (row >= pass.first) return in.convolved[row] + column;
    if (pass.source < 0) return kZeros;
    return states[pass.source] + (row - pass.first + taps - 1) * channels + column;
  }

  void convolve(const StatePass& pass, int token, int part) const {
    const int column = part * size;
    const float* inputs[kMostTaps];
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(pass, token + tap + 1 - taps, column);
    kernels.convolve(inputs, &heads.convolution[column], taps, channels, size,
                     part < 2 * heads.keys, mixed[token] + column);
    if (token + 1 == pass.stop || token + 1 == pass.cut) {
      float* kept = states[token + 1 == pass.stop ? pass.target : pass.spare] + column;
      for (int tap = 1; tap < taps; ++tap) {
        std::copy_n(inputs[tap], size, kept + (tap - 1) * channels);
      }
    }
    if (part >= 2 * heads.keys) find_rates(token, part - 2 * heads.keys);
  }

  void find_rates(int token, int head) const {
    mixed[token][channels + head] = 1 / (1 + std::exp(-in.writes[token][head]));
    float* retained = mixed[token] + channels + heads.values + head * decays;
    if (heads.least_decay) {
      return kernels.fade(in.times[token] + head * size, &heads.decay_bias[head * size],
                          heads.decay_rates[head], heads.least_decay, size, retained);
    }
    const float time = in.times[token][head] + heads.decay_bias[head];
    const float decay = heads.decay_rates[head] * (time > 20 ? time : std::log1p(std::exp(time)));
    *retained = decay < -40 ? 0 : std::exp(decay);  // subnormal numbers are slow
  }

  void scan(const StatePass& pass, int head, int strip) const {
    const int key = heads.tiled ? head % heads.keys : head / (heads.values / heads.keys);
    const int place = history + (head * strips + strip) * size * kStripColumns;
    const float* before = pass.source < 0 ? kZeros : states[pass.source] + place;
    const auto run = [&](int first, int stop, int slot) {
      float *row = mixed[first], *after = states[slot] + place;
      kernels.scan({row + key * size, row + (heads.keys + key) * size,
                    row + channels + heads.values + head * decays, row + channels + head,
                    row + (2 * heads.keys + head) * size + strip * kStripColumns,
                    size_t(mixed.stride), stop - first, size, before, after, decays > 1});
      before = after;
    };
    if (pass.cut > pass.first) run(pass.first, pass.cut, pass.spare);
    run(pass.cut, pass.stop, pass.target);
  }

  void finish(int token, int head) const {
    float* read = mixed[token] + (2 * heads.keys + head) * size;
    // A larger epsilon stands for the queries' scale of 1 / sqrt(size).
    float *gated = out[token] + head * size, *normed = heads.sigmoid_gates ? gated : read;
    cpu.kernels.rms_norm(read, heads.norm.data(), heads.eps * size, size, normed);
    const float* gates = in.gates[token] + head * size;
    if (heads.sigmoid_gates) return kernels.sigmoid_gate(gates, false, size, gated);
    cpu.kernels.swiglu(gates, read, size, gated);
  }
};

}  // namespace

std::vector<StatePass> read_passes(Rows<const int32_t> table, int tokens, int slots) {
  require(table.width == 6, "a pass has six numbers");
  std::vector<StatePass> passes;
  int covered = 0;
  for (int i = 0; i < table.count && covered < tokens; ++i) {
    const int32_t* row = table[i];
    const StatePass pass{row[0], row[1], row[2], row[3], row[4], row[5]};
    require(pass.first == covered && pass.first <= pass.cut && pass.cut < pass.stop,
            "passes must follow one another");
    require(pass.source >= -1 && std::min(pass.target, pass.spare) >= 0 &&
                std::max({pass.source, pass.target, pass.spare}) < slots &&
                pass.source != pass.target,
            "a pass must go from one slot to another");
    covered = pass.stop;
    passes.push_back(pass);
  }
  require(covered == tokens, "passes must cover the step");
  return passes;
}

DeltaInputs delta_inputs(Input projected, Input gates, Input times, const DeltaHeads& heads) {
  int used = 0;
  const auto next = [&](int width) {
    require(width >= 0 && (used += width) <= projected.width, "the delta rule lacks some inputs");
    return projected.columns(used - width, width);
  };
  return {next((2 * heads.keys + heads.values) * heads.size),
          gates.data ? gates : next(heads.values * heads.size), next(heads.values),
          times.data ? times : next(heads.values)};
}

void delta_rule(Processor& cpu, const DeltaInputs& in, const DeltaHeads& heads, Output states,
                Rows<const int32_t> table, Output mixed, Output out) {
  require(heads.keys > 0 && heads.values > 0 && heads.values % heads.keys == 0 && heads.size > 0 &&
              heads.size % kStripColumns == 0 && heads.size <= kMostSize,
          "heads must come in equal groups, with a size that is a multiple of 32 up to 128");
  const DeltaStep step{cpu, in, heads, states, mixed, out};
  const int tokens = out.count, times = heads.values * step.decays;
  require(step.taps >= 1 && step.taps <= kMostTaps && out.is(tokens, heads.values * heads.size) &&
              mixed.is(tokens, step.channels + heads.values + times) &&
              in.convolved.is(tokens, step.channels) && in.gates.is(tokens, out.width) &&
              in.writes.is(tokens, heads.values) && in.times.is(tokens, times) &&
              states.width == step.history + out.width * heads.size &&
              std::ssize(heads.decay_rates) == heads.values &&
              std::ssize(heads.decay_bias) == times && std::ssize(heads.norm) == heads.size,
          "the delta rule's buffers must match its heads");
  const std::vector<StatePass> passes = read_passes(table, tokens, states.count);

  // A long step's tasks are whole rows, and a short one's are single heads.
  const auto each_head = [&](int count, const auto& work) {
    return [&, count, work](Claim claim) {
      const int each = tokens > kSmallStep ? count : 1, first = claim.task * each;
      for (int i = first; i < first + each; ++i) work(i / count, i % count);
    };
  };
  const auto tasks = [&](int count) { return tokens > kSmallStep ? tokens : tokens * count; };
  const auto convolve = each_head(
      step.parts, [&](int token, int part) { step.convolve(pass_of(passes, token), token, part); });
  const int count = static_cast<int>(passes.size());
  // Heads come first, so that each thread gets a part of a long pass.
  const auto scan = [&](Claim claim) {
    const int strip = claim.task / count;
    step.scan(passes[claim.task % count], strip / step.strips, strip % step.strips);
  };
  const auto finish =
      each_head(heads.values, [&](int token, int head) { step.finish(token, head); });
  cpu.pool.run({Stage(tasks(step.parts), convolve), Stage(heads.values * step.strips * count, scan),
                Stage(tasks(heads.values), finish)});
}

void sigmoid_gate(Processor& cpu, Input gates, Output x) {
  require(gates.count == x.count && (gates.width == 1 || gates.width == x.width) &&
              x.width % kGroup == 0,
          "a gate needs one value for each row, or for each column too");
  const RecurrentKernels& kernels = kernels_of(cpu);
  cpu.each_row(x.count, x.width, [&](int row) {
    kernels.sigmoid_gate(gates[row], gates.width == 1, x.width, x[row]);
  });
}

void norm_parts(Processor& cpu, Output x, std::span<const Vector> weights, float eps) {
  int left = x.width;
  for (const Vector weight : weights) {
    left -= static_cast<int>(weight.size());
    require(left >= 0 && weight.size() % kHeadSizeUnit == 0, "norms must cover whole heads");
  }
  cpu.each_row(x.count, x.width, [&](int row) {
    float* part = x[row];
    for (const Vector weight : weights) {
      cpu.kernels.rms_norm(part, weight.data(), eps, static_cast<int>(weight.size()), part);
      part += weight.size();
    }
  });
}

}  // namespace windlass
