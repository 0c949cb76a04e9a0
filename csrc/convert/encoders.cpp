// Compiled for plain x86-64 and for AVX2, without fused multiplication. So that the linker cannot
// mix the two, nothing of the standard library is used.
#include "csrc/convert/encoders.h"

#include <emmintrin.h>

#include "csrc/convert/half.h"

namespace windlass::convert::WINDLASS_ISA {
namespace {

constexpr int kGroup = 32;

uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

// Compared as integers, so that a NaN wins.
float largest_size(const float* x) {
  int32_t largest = 0;
  _Pragma("GCC unroll 4") for (int i = 0; i < kGroup; ++i) {
    const int32_t size = bits_of(x[i]) & 0x7FFFFFFF;
    largest = size > largest ? size : largest;
  }
  return __builtin_bit_cast(float, largest);
}

// Far below float16's least step, where the inverse could overflow, a block is all zeros.
float inverse(float scale) { return __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0; }

bool f32(const float* x, uint8_t* out) {
  __builtin_memcpy(out, x, 4);
  return true;
}

bool bf16(const float* x, uint8_t* out) {
  const uint16_t rounded = (bits_of(*x) + 0x7FFF + (bits_of(*x) >> 16 & 1)) >> 16;
  __builtin_memcpy(out, &rounded, 2);
  return true;
}

bool q8_0(const float* x, uint8_t* __restrict out) {
  const float scale = largest_size(x) / 127, factor = inverse(scale);
  if (!store_scale(scale, out)) return false;
  for (int i = 0; i < kGroup; ++i) {
    const float level = x[i] * factor;  // Halves round away from zero.
    out[2 + i] = uint8_t(int(level + __builtin_copysignf(0.49999997f, level)));
  }
  return true;
}

// The first weight of the largest size.
float peak(const float* x) {
  const uint32_t size = bits_of(largest_size(x));
  uint32_t places = 0;
  for (int i = 0; i < kGroup; i += 4) {
    const auto four = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x + i));
    const auto equal = _mm_cmpeq_epi32(four & _mm_set1_epi32(0x7FFFFFFF), _mm_set1_epi32(size));
    places |= uint32_t(_mm_movemask_ps(_mm_castsi128_ps(equal))) << i;
  }
  return x[__builtin_ctz(places)];
}

bool q4_0(const float* x, uint8_t* out) {
  const float scale = peak(x) / -8, factor = inverse(scale);
  if (!store_scale(scale, out)) return false;
  const auto four = [&](int i) { return _mm_cvttps_epi32(_mm_loadu_ps(x + i) * factor + 8.5f); };
  const auto eight = [&](int i) { return _mm_packs_epi32(four(i), four(i + 4)); };
  const auto sixteen = [&](int i) {
    return _mm_min_epu8(_mm_packus_epi16(eight(i), eight(i + 8)), _mm_set1_epi8(15));
  };
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 2),
                   sixteen(0) | _mm_slli_epi16(sixteen(16), 4));
  return true;
}

// Q4_K has eight groups, each with weight = step * level - drop. Here each has a lane.
using Lanes = float __attribute__((vector_size(32)));
using Integers = int32_t __attribute__((vector_size(32)));

#ifdef __AVX__  // GCC would compare and blend.
Lanes least(Lanes a, Lanes b) { return __builtin_ia32_minps256(a, b); }
Lanes most(Lanes a, Lanes b) { return __builtin_ia32_maxps256(a, b); }
#else
Lanes least(Lanes a, Lanes b) { return a < b ? a : b; }
Lanes most(Lanes a, Lanes b) { return a > b ? a : b; }
#endif
Lanes inverse(Lanes x) { return x > 1e-30f ? 1 / x : Lanes{}; }
Lanes nearest(Lanes x, float top) {
  return (least(most(x, Lanes{}), Lanes{} + top) + 0x1p23f) - 0x1p23f;
}
float largest(Lanes x) {
  float found = 0;
  for (int i = 0; i < 8; ++i) found = x[i] > found ? x[i] : found;
  return found;
}

struct Line {
  Lanes step, drop;
};

// The best so far of each group.
struct Choice {
  Line line{};
  Lanes error = Lanes{} + __builtin_inff();

  void consider(Line other, Lanes other_error) {
    const Integers better = other_error < error;
    line = {better ? other.step : line.step, better ? other.drop : line.drop};
    error = better ? other_error : error;
  }
};

struct Groups {
  Lanes x[kGroup];
  Lanes sum{}, low{}, high{};

  explicit Groups(const float* weights) {
    for (int i = 0; i < kGroup; ++i) {
      const float* at = weights + i;
      x[i] = Lanes{at[0], at[32], at[64], at[96], at[128], at[160], at[192], at[224]};
      sum += x[i];
      low = least(low, x[i]);  // A drop cannot be negative.
      high = i ? most(high, x[i]) : x[i];
    }
  }

  template <class Use>
  void for_levels(Line line, Use use) const {
    const Lanes factor = inverse(line.step);
    for (int i = 0; i < kGroup; ++i) use(i, nearest((x[i] + line.drop) * factor, 15));
  }

  // Offers the least-squares line through the levels that `guess` gives.
  void refit(Line guess, Choice& best) const {
    Lanes levels{}, squares{}, products{};
    for_levels(guess, [&](int i, Lanes level) {
      levels += level;
      squares += level * level;
      products += level * x[i];
    });
    Lanes step = (kGroup * products - levels * sum) * inverse(kGroup * squares - levels * levels);
    const Lanes drop = most((step * levels - sum) * (1.0f / kGroup), Lanes{});
    step = most((products + drop * levels) * inverse(squares), Lanes{});
    // The squared error, less the weights' own squares.
    best.consider({step, drop}, step * (step * squares - 2 * (products + drop * levels)) +
                                    drop * (kGroup * drop + 2 * sum));
  }

  Lanes error(Line line) const {
    Lanes total{};
    for_levels(line, [&](int i, Lanes level) {
      const Lanes miss = level * line.step - line.drop - x[i];
      total += miss * miss;
    });
    return total;
  }
};

bool q4_k(const float* weights, uint8_t* out) {
  const Groups groups(weights);
  for (int group = 0; group < 8; ++group) {
    if (!(__builtin_fabsf(groups.sum[group]) + groups.high[group] < 1e9f)) return false;
  }
  // How many steps the least and the greatest weight may lie beyond the levels.
  static constexpr float kOverhangs[][2] = {{0, 0},         {0.35f, 0},     {0, 0.35f},
                                            {0.35f, 0.35f}, {-0.25f, 0.1f}, {0.1f, -0.25f}};
  Choice fitted;
  for (const auto [below, above] : kOverhangs) {
    const Lanes step = (groups.high - groups.low) * (1 / (15 + below + above));
    groups.refit({step, -groups.low - below * step}, fitted);
  }

  // Steps and drops are 6-bit multiples of two float16. Each may round either way.
  const float step_unit = store_half(largest(fitted.line.step) / 63, out);
  const float drop_unit = store_half(largest(fitted.line.drop) / 63, out + 2);
  if (!__builtin_isfinite(step_unit + drop_unit)) return false;
  Choice multiples;
  for (int way = 0; way < 4; ++way) {
    const Lanes step = nearest(fitted.line.step * inverse(step_unit) + (way % 2 - 0.5f), 63);
    const Lanes drop = nearest(fitted.line.drop * inverse(drop_unit) + (way / 2 - 0.5f), 63);
    multiples.consider({step, drop}, groups.error({step * step_unit, drop * drop_unit}));
  }

  const auto [step, drop] = multiples.line;
  const Integers steps = __builtin_convertvector(step, Integers);
  const Integers drops = __builtin_convertvector(drop, Integers);
  for (int i = 0; i < 4; ++i) {
    out[4 + i] = uint8_t(steps[i] | steps[4 + i] >> 4 << 6);
    out[8 + i] = uint8_t(drops[i] | drops[4 + i] >> 4 << 6);
    out[12 + i] = uint8_t((steps[4 + i] & 15) | drops[4 + i] << 4);
  }
  groups.for_levels({step * step_unit, drop * drop_unit}, [&](int i, Lanes level) {
    using Pairs = uint64_t __attribute__((vector_size(32)));
    const Pairs pairs = Pairs(__builtin_convertvector(level, Integers));
    const Pairs bytes = pairs | pairs >> 28;
    for (int pair = 0; pair < 4; ++pair) out[16 + kGroup * pair + i] = uint8_t(bytes[pair]);
  });
  return true;
}

template <size_t kWeights, size_t kBytes, auto kBlock>
constexpr Encoder encoder(const char* name) {
  return {name, kWeights, kBytes, [](const float* weights, size_t blocks, uint8_t* out) {
            for (size_t i = 0; i < blocks; ++i) {
              if (!kBlock(weights + i * kWeights, out + i * kBytes)) return false;
            }
            return true;
          }};
}

}  // namespace

const Encoder kEncoders[kEncoderCount] = {
    encoder<1, 4, f32>("F32"),     encoder<1, 2, bf16>("BF16"),     encoder<32, 34, q8_0>("Q8_0"),
    encoder<32, 18, q4_0>("Q4_0"), encoder<256, 144, q4_k>("Q4_K"),
};

}  // namespace windlass::convert::WINDLASS_ISA
