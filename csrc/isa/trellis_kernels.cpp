// Compiled once for each instruction set. A lane decodes one unit, so that all shifts are constants
// and all lanes want the same activation.
#include "csrc/trellis_kernels.h"

#include "csrc/isa/hadamard.h"
#include "csrc/isa/panel.h"

namespace windlass::WINDLASS_ISA {
namespace {

constexpr int kBlock = kTrellisBlock, kVectors = kBlock / kLanes;
constexpr int kUnitColumns = 16, kPlaneBytes = 256, kScaleBytes = kBlock * sizeof(Half);
// A strip is a vector of units, each with two rows.
constexpr int kStripRows = 2 * kLanes, kStrips = kBlock / kStripRows;
constexpr int kMostBands = kMaxProductRows / kBlock;
// The extra line keeps tokens from sharing cache sets.
constexpr int kInputStride = kBlock + 16, kSumStride = kMaxProductRows + 16;
static_assert(kMaxBlockTokens * (kInputStride + kSumStride + 1) * sizeof(float) <= kWorkspaceBytes);

// A weight is kScale * level(state) + kOffset.
template <uint32_t kFactor, uint32_t kAddend>
struct SumOfHalves {
  static constexpr float kScale = 1, kOffset = 0;
  INLINE static Floats level(Words state) {
    const Words mixed = state * kFactor + kAddend;
    // The codebook's mask and flips, moved to a float's places. No half is ever subnormal.
    const auto top_half = [](Words x) INLINED {
      return Floats((Words(Ints(x) >> 3) & 0x81FFE000) ^ 0x3F6C0000);
    };
    return top_half(mixed) + top_half(mixed << 16);
  }
};
using Default = SumOfHalves<89226354, 64248484>;
using Mcg = SumOfHalves<0xCBAC1FED, 0>;

struct Mul1 {
  static constexpr float kScale = 0x1.BB8p-8f, kOffset = 1024 * kScale - 0x1.4C4p3f;
  INLINE static Floats level(Words state) {
    ByteDot<127, 1> bytes;  // Against ones, larger bytes cannot overflow either.
    bytes.add(0, state * 0x83DCD12D, Words{} + 0x01010101);
    return to_floats(bytes.sum);
  }
};

// Calls put(column, row, levels) for the 16 columns and 2 rows of a vector of units.
template <int kBits, class Codebook, class Put>
INLINE void decode_units(const uint8_t* planes, Put put) {
  Words words[kBits + 1];
  UNROLL for (int i = 0; i < kBits; ++i) words[i + 1] = load<Words>(planes + i * kPlaneBytes);
  words[0] = pick_words(words[kBits], lane_words([](int i) { return (i & 8) | ((i + 7) & 7); }));
  UNROLL for (int i = 0; i < 32; ++i) {
    const int column = i / 2, row = i % 2;
    const int place = column % 8 / 2 * 8 + row * 4 + column / 8 * 2 + column % 2;
    const int end = (place + 1) * kBits, word = (end + 31) / 32, shift = 32 * word - end;
    Words state = words[word] >> shift;
    if (shift > 16) state |= words[word - 1] << (32 - shift);
    if (shift != 16) state &= 0xFFFF;
    put(column, row, Codebook::level(state));
  }
}

// Adds the products of one token with a strip of a block, with the same bits as multiply_strip.
template <int kBits, class Codebook>
void stream_strip(const uint8_t* planes, const float* x, float* sums) {
  Floats totals[] = {load<Floats>(sums), load<Floats>(sums + kLanes)};
  _Pragma("GCC unroll 1") for (int first = 0; first < kBlock; first += kUnitColumns) {
    decode_units<kBits, Codebook>(planes, [&](int column, int row, Floats levels) INLINED {
      totals[row] = fma(levels, splat(x[first + column]), totals[row]);
      settle(totals[row]);
    });
    planes += kBits * kPlaneBytes;
  }
  store(sums, totals[0]);
  store(sums + kLanes, totals[1]);
}

using StripLevels = Floats[kBlock][2];

template <int kBits, class Codebook>
void unpack_strip(const uint8_t* planes, StripLevels& out) {
  _Pragma("GCC unroll 1") for (int first = 0; first < kBlock; first += kUnitColumns) {
    decode_units<kBits, Codebook>(planes, [&](int column, int row, Floats levels)
                                              INLINED { out[first + column][row] = levels; });
    planes += kBits * kPlaneBytes;
  }
}

[[gnu::noinline]] void multiply_strip(const StripLevels& levels, const float* x, int tokens,
                                      float* sums) {
  for (int token = 0; token < tokens; token += kPanelRows) {
    with_constant<kPanelRows>(tokens - token, [&]<int kCount>() INLINED {
      multiply_panel<kCount, 2>([&](int t) INLINED { return x + (token + t) * kInputStride; },
                                [&](int column, int row) INLINED { return levels[column][row]; },
                                kBlock, true, sums + token * kSumStride, kSumStride);
    });
  }
}

INLINE Floats scales_at(const uint8_t* scales, int vector) {
  return to_floats(load<Halves>(scales + vector * sizeof(Halves)));
}

// Scales and transforms a block of inputs, of which the first `count` exist. Returns their sum.
[[gnu::noinline]] float transform_inputs(const float* x, int count, const uint8_t* scales,
                                         float* out) {
  for (int v = 0, i = 0; v < kVectors; ++v, i += kLanes) {
    store(out + i, i < count ? load<Floats>(x + i) * scales_at(scales, v) : Floats{});
  }
  const float sum = out[0] * __builtin_sqrtf(kBlock);  // The transform's other columns sum to 0.
  hadamard(out, kBlock);
  return sum;
}

// From a band's sums, in the order of its strips, to its results.
[[gnu::noinline]] void transform_outputs(const float* sums, float scale, float offset,
                                         const uint8_t* scales, float* out) {
  for (int v = 0; v < kVectors; ++v) {
    const auto of_quad = [&](int quad) INLINED {
      const int row = v * kLanes + 4 * quad, unit = row / 16 * 8 + row % 8;
      return sums + unit / kLanes * kStripRows + row / 8 % 2 * kLanes + unit % kLanes;
    };
    store(out + v * kLanes, fma(Floats(load_quads(of_quad)), splat(scale), splat(offset)));
  }
  hadamard(out, kBlock);
  for (int v = 0; v < kVectors; ++v, out += kLanes)
    store(out, load<Floats>(out) * scales_at(scales, v));
}

struct Decoder {
  int bits;
  float scale, offset;
  void (*stream)(const uint8_t*, const float*, float*);
  void (*unpack)(const uint8_t*, StripLevels&);
};

// A few bands, which share the transforms of their inputs.
struct Bands {
  const Decoder& decoder;
  const Matrix& matrix;
  const Product& product;
  int first, count;

  const int blocks = (matrix.columns + kBlock - 1) / kBlock;
  const int block_bytes = kBlock * kBlock / 8 * decoder.bits;
  float* const inputs = static_cast<float*>(product.workspace);
  float* const sums = inputs + product.tokens * kInputStride;
  float* const input_sums = sums + product.tokens * kSumStride;

  const uint8_t* band(int number) const {
    return matrix.data + blocks * kScaleBytes + size_t(first + number) * kBlock * matrix.row_bytes;
  }

  void multiply() const {
    for (int token = 0; token < product.tokens; ++token) {
      __builtin_memset(sums + token * kSumStride, 0, count * kBlock * sizeof(float));
      input_sums[token] = 0;
    }
    for (int block = 0; block < blocks; ++block) {
      for (int token = 0; token < product.tokens; ++token) {
        input_sums[token] +=
            transform_inputs(static_cast<const float*>(product.inputs[token]) + block * kBlock,
                             matrix.columns - block * kBlock, matrix.data + block * kScaleBytes,
                             inputs + token * kInputStride);
      }
      for (int number = 0; number < count; ++number) {
        add_block(band(number) + kScaleBytes + block * block_bytes, sums + number * kBlock);
      }
    }
    for (int number = 0; number < count; ++number) write_band(number);
  }

  void add_block(const uint8_t* block, float* out) const {
    const int share = block_bytes / kStrips;
    for (int strip = 0; strip < kStrips; ++strip, out += kStripRows) {
      for (int at = 0; at < share; at += 64) {
        __builtin_prefetch(block + block_bytes + strip * share + at, 0, 2);
      }
      const uint8_t* planes = block + strip * sizeof(Words);
      if (kTuned && product.tokens == 1) {
        decoder.stream(planes, inputs, out);
      } else {
        StripLevels levels;
        decoder.unpack(planes, levels);
        multiply_strip(levels, inputs, product.tokens, out);
      }
    }
  }

  void write_band(int number) const {
    // The place of the band's first row among the wanted ones.
    const int top = (first + number) * kBlock - matrix.lead - product.first_row;
    const int start = top < 0 ? -top : 0, stop = min(kBlock, product.rows - top);
    for (int token = 0; token < product.tokens; ++token) {
      float results[kBlock];
      transform_outputs(sums + token * kSumStride + number * kBlock, decoder.scale,
                        decoder.offset * input_sums[token], band(number), results);
      __builtin_memcpy(product.out + token * product.stride + (top + start), results + start,
                       (stop - start) * sizeof(float));
    }
  }
};

[[gnu::noinline]] void multiply_bands(const Decoder& decoder, const Matrix& matrix,
                                      const Product& product) {
  const int row = matrix.lead + product.first_row, stop = (row + product.rows - 1) / kBlock + 1;
  for (int first = row / kBlock; first < stop; first += kMostBands) {
    Bands{decoder, matrix, product, first, min(kMostBands, stop - first)}.multiply();
  }
}

template <int kBits, class Codebook>
void multiply(const Matrix& matrix, const Product& product) {
  Decoder decoder{kBits, Codebook::kScale, Codebook::kOffset, nullptr,
                  unpack_strip<kBits, Codebook>};
  if constexpr (kTuned) decoder.stream = stream_strip<kBits, Codebook>;
  multiply_bands(decoder, matrix, product);
}

template <int kBits, class Codebook>
constexpr FormatKernels row(const char* name) {
  return {name, kBlock, kBlock / 8 * kBits, 0, false, multiply<kBits, Codebook>, nullptr};
}

}  // namespace

#define WIDTH(bits)                                                        \
  row<bits, Default>("EXL3_" #bits), row<bits, Mcg>("EXL3_" #bits "_MCG"), \
      row<bits, Mul1>("EXL3_" #bits "_MUL1")

extern const TrellisKernels kTrellisKernels{
    {WIDTH(1), WIDTH(2), WIDTH(3), WIDTH(4), WIDTH(5), WIDTH(6), WIDTH(7), WIDTH(8)}};

}  // namespace windlass::WINDLASS_ISA
