// All that differs between instruction sets. The rest of csrc/isa is one source on these
// primitives, compiled once for each set into the namespace WINDLASS_ISA.
//
// Nothing in csrc/isa may call an inline function from outside that namespace, such as std::min:
// the linker keeps one copy, which could be the AVX-512 one.
#pragma once

#include <immintrin.h>

#include <type_traits>

#include "csrc/kernel_set.h"

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace windlass::WINDLASS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#define X86(name) _mm512_##name
using NativeInts = __m512i;
#else
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#if defined(__AVX2__)
#define X86(name) _mm256_##name
using NativeInts = __m256i;
#endif
#endif

#if defined(X86)
constexpr bool kTuned = true;
#else
constexpr bool kTuned = false;  // and so not worth the time to compile variants
#endif

// A quad is four adjacent lanes: the 16 bytes within which shuffles are cheap.
constexpr int kQuads = kLanes / 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Halves = Half __attribute__((vector_size(2 * kLanes)));

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class Vector, class Fn>
INLINE Vector each_lane(Fn f) {
  if constexpr (kLanes == 8) {
    return Vector{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)};
  } else {
    return Vector{f(0), f(1), f(2),  f(3),  f(4),  f(5),  f(6),  f(7),
                  f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)};
  }
}

template <class Fn>
INLINE Words lane_words(Fn f) {
  return each_lane<Words>([&](int lane) INLINED { return static_cast<uint32_t>(f(lane)); });
}

INLINE Floats splat(float value) {
  return each_lane<Floats>([&](int) INLINED { return value; });
}
INLINE Words splat_word(const void* from) { return Words(splat(load<float>(from))); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE auto low_bytes(Ints x) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(x, Bytes);
}
INLINE Floats to_floats(Words x) { return to_floats(Ints(x)); }

#if defined(X86)

// Keeps the compiler from regrouping a chain of sums, which spills registers.
template <class Vector>
INLINE void settle(Vector& x) {
  asm("" : "+v"(x));
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Ints nearest(Floats x) { return Ints(X86(cvtps_epi32)(x)); }
INLINE Halves to_halves(Floats x) { return Halves(X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)); }

// In each quad: {x[a], x[b], y[c], y[d]}.
template <int a, int b, int c, int d>
INLINE Words pick_lanes(Words x, Words y) {
  return Words(X86(shuffle_ps)(Floats(x), Floats(y), a | b << 2 | c << 4 | d << 6));
}

// In each quad, the bytes of `x` at `indices` modulo 16; zero for an index from 0x80.
INLINE Words pick_bytes(Words x, Words indices) {
  return Words(X86(shuffle_epi8)(NativeInts(x), NativeInts(indices)));
}

template <class Address>
INLINE Words load_quads(Address of_quad) {
  const auto quad = [&](int i) INLINED { return load<__m128i>(of_quad(i)); };
#if defined(__AVX512F__)
  __m512i all = _mm512_inserti32x4(_mm512_castsi128_si512(quad(0)), quad(1), 1);
  return Words(_mm512_inserti32x4(_mm512_inserti32x4(all, quad(2), 2), quad(3), 3));
#else
  return Words(_mm256_inserti128_si256(_mm256_castsi128_si256(quad(0)), quad(1), 1));
#endif
}

#if defined(__AVX512F__)
INLINE Floats to_floats(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
INLINE Floats swap_quads(Floats x, int distance) {
  return distance == 1 ? _mm512_shuffle_f32x4(x, x, 0xB1) : _mm512_shuffle_f32x4(x, x, 0x4E);
}
// A word of two halves for each eight lanes, which get them in turns.
template <class Pair>
INLINE Floats spread_half_pairs(Pair of_octet) {
  const auto octet = [&](int i) INLINED { return _mm256_set1_epi32(of_octet(i)); };
  return to_floats(Halves(_mm256_blend_epi32(octet(0), octet(1), 0xF0)));
}
#else
INLINE Floats to_floats(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
INLINE Floats swap_quads(Floats x, int) { return _mm256_permute2f128_ps(x, x, 1); }
template <class Pair>
INLINE Floats spread_half_pairs(Pair of_octet) {
  return to_floats(Halves(_mm_set1_epi32(of_octet(0))));
}
#endif

// A gather waits for what its register held, which compilers forget if they know its mask.
#if defined(__AVX512F__)
#define GATHERS
INLINE Words gather(const int32_t* table, Words indices) {
  __mmask16 all = 0xFFFF;
  asm("" : "+k"(all));
  return Words(_mm512_mask_i32gather_epi32(__m512i{}, all, __m512i(indices), table, 4));
}
#elif defined(__AVXVNNI__)
#define GATHERS
INLINE Words gather(const int32_t* table, Words indices) {
  __m256i all = __m256i(~Words{});
  asm("" : "+v"(all));
  return Words(_mm256_mask_i32gather_epi32(__m256i{}, table, __m256i(indices), all, 4));
}
#else
// Most processors with nothing newer than AVX2 gather in microcode, and this is quicker.
template <class Address>
INLINE Words load_lanes(Address of_lane) {
  const auto one = [&](int lane) INLINED { return __m256i(splat_word(of_lane(lane))); };
  const auto two = [&](int i) INLINED { return _mm256_blend_epi32(one(i), one(i + 1), 0xAA); };
  const auto four = [&](int i) INLINED { return _mm256_blend_epi32(two(i), two(i + 2), 0xCC); };
  return Words(_mm256_blend_epi32(four(0), four(4), 0xF0));
}
#endif

INLINE Words widen(Halves x) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(x)));
#else
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#endif
}

// The lanes of `x` at `indices`, modulo kLanes.
INLINE Words pick_words(Words x, Words indices) {
#if defined(__AVX512F__)
  return Words(_mm512_permutexvar_epi32(__m512i(indices), __m512i(x)));
#else
  return Words(_mm256_permutevar8x32_epi32(__m256i(x), __m256i(indices)));
#endif
}

// A byte for each lane, with its sign extended.
INLINE Halves load_signed_bytes(const void* from) {
#if defined(__AVX512F__)
  return Halves(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
#endif
}

// The top halves of the first vector's lanes, then those of the second's.
INLINE Words join_tops(Words early, Words late) {
#if defined(__AVX512F__)
  const Words odd = lane_words([](int lane) { return 0x00030001 + lane * 0x00040004; });
  return Words(_mm512_permutex2var_epi16(__m512i(early), __m512i(odd), __m512i(late)));
#else
  return Words(_mm256_permute4x64_epi64(
      _mm256_packus_epi32(__m256i(early >> 16), __m256i(late >> 16)), 0xD8));
#endif
}

#else
#include "csrc/isa/simd_plain.h"
#endif

// A block of 256 weights has eight lanes. These take 32 bytes from of_octet(i) for each eight, or
// else 16 bytes twice.
#if defined(__AVX512F__)
template <bool kTwice, class Address>
INLINE Words load_octets(Address of_octet) {
  if constexpr (kTwice) {
    const __m512i early = _mm512_broadcast_i32x4(load<__m128i>(of_octet(0)));
    return Words(_mm512_mask_broadcast_i32x4(early, 0xFF00, load<__m128i>(of_octet(1))));
  }
  const __m512i early = _mm512_castsi256_si512(load<__m256i>(of_octet(0)));
  return Words(_mm512_inserti32x8(early, load<__m256i>(of_octet(1)), 1));
}
#else
template <bool kTwice, class Address>
INLINE Words load_octets(Address of_octet) {
#if defined(__AVX2__)
  if constexpr (kTwice) return Words(_mm256_broadcastsi128_si256(load<__m128i>(of_octet(0))));
#endif
  return kTwice ? load_quads([&](int) INLINED { return of_octet(0); }) : load<Words>(of_octet(0));
}
#endif

// byte_above_base(x, i) is this plus the i-th byte of each lane.
constexpr float kByteBase = 32768;

#if defined(__AVX512F__)
INLINE Words merge_bytes(Words into, uint64_t mask, Words from, uint32_t places) {
  const Words indices =
      lane_words([&](int lane) INLINED { return places + lane % 4 * 0x04040404; });
  return Words(_mm512_mask_shuffle_epi8(__m512i(into), mask * 0x1111111111111111, __m512i(from),
                                        __m512i(indices)));
}
INLINE Floats byte_above_base(Words x, int i) {
  if (i == 1) return Floats((x & 0xFF00) | Words(splat(kByteBase)));
  return Floats(merge_bytes(Words(splat(kByteBase)), 0b0010, x, i << 8));
}
// The even quads of the two in turns, or else the odd ones.
INLINE Words interleave_quads(Words x, Words y, int odd) {
  const Words indices =
      lane_words([&](int lane) INLINED { return lane / 4 % 2 * 16 + (lane & 11) + 4 * odd; });
  return Words(_mm512_permutex2var_epi32(__m512i(x), __m512i(indices), __m512i(y)));
}
// In each lane, the top half of `low` below that of `high`.
INLINE Words pair_tops(Words low, Words high) { return merge_bytes(high, 0b0011, low, 0x0302); }
#else
INLINE Floats byte_above_base(Words x, int i) { return to_floats(x >> 8 * i & 255) + kByteBase; }
INLINE Words pair_tops(Words low, Words high) { return low >> 16 | (high & 0xFFFF0000); }
#endif

#if defined(__AVX512VBMI__)
// The bytes of a table of kEntries at 256 * high + low. A gather takes longer than these shuffles.
template <int kEntries>
INLINE Words look_up_bytes(const uint8_t* table, Words low, Words high) {
  if constexpr (kEntries == 128) {
    return Words(
        _mm512_permutex2var_epi8(load<__m512i>(table), __m512i(low), load<__m512i>(table + 64)));
  } else {
    const __mmask64 late =
        kEntries == 256 ? _mm512_movepi8_mask(__m512i(low))
                        : _mm512_test_epi8_mask(__m512i(high), _mm512_set1_epi8(kEntries / 512));
    return Words(_mm512_mask_blend_epi8(
        late, __m512i(look_up_bytes<kEntries / 2>(table, low, high)),
        __m512i(look_up_bytes<kEntries / 2>(table + kEntries / 2, low, high))));
  }
}

// In each lane, byte i is the eight bits from `first` plus byte i of `places`. Bits from outside
// the lane may be anything.
INLINE Words bytes_at_bits(Words x, uint32_t places, int first) {
  const Words starts = lane_words(
      [&](int lane) INLINED { return places + (64 + lane % 2 * 32 + first) * 0x01010101u; });
  return Words(_mm512_multishift_epi64_epi8(__m512i(starts), __m512i(x)));
}

INLINE Words count_bits_of_bytes(Words x) { return Words(_mm512_popcnt_epi8(__m512i(x))); }
#endif

#if defined(__AVX512BF16__)
// In each lane, `sum` gains the products of two pairs of bfloat16.
INLINE Floats add_half_pairs(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

// ByteDot<kLargest, kSteps> sums, in each lane, the products of `kSteps` words of four weights with
// words of four int8 activations. Where kDotTakesAnyByte, weights are any unsigned bytes. Elsewhere
// they are at most kLargest, or int8 if that is kSignedBytes. It holds the fewest registers when it
// is given kBurst steps in a row.
constexpr int kSignedBytes = 255;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr bool kDotTakesAnyByte = true;

template <int kLargest, int kSteps>
struct ByteDot {
  static constexpr int kBurst = 1;
  Ints sum{};
  INLINE void add(int, Words weights, Words x) {
#if defined(__AVX512VNNI__)
    sum = Ints(_mm512_dpbusd_epi32(NativeInts(sum), NativeInts(weights), NativeInts(x)));
#else
    sum = Ints(_mm256_dpbusd_avx_epi32(NativeInts(sum), NativeInts(weights), NativeInts(x)));
#endif
    settle(sum);
  }
};

#elif defined(__AVX2__)

constexpr bool kDotTakesAnyByte = false;

// Products stay in 16 bits for as many steps as cannot overflow, which halves the multiplies.
template <int kLargest, int kSteps>
struct ByteDot {
  static constexpr int kRoom = 32767 / (2 * 127 * (kLargest == kSignedBytes ? 128 : kLargest));
  static constexpr int kRun = kRoom >= kSteps ? kSteps : kRoom >= 2 ? 2 : 1;
  static constexpr int kBurst = kRun < kSteps ? kRun : 1;
  Ints sum{};
  Shorts run{};

  INLINE void add(int step, Words weights, Words x) {
    __m256i left = __m256i(weights), right = __m256i(x);
    if constexpr (kLargest == kSignedBytes) {
      right = _mm256_sign_epi8(right, left);
      left = _mm256_abs_epi8(left);
    }
    const Shorts products = Shorts(_mm256_maddubs_epi16(left, right));
    run = step % kRun ? run + products : products;
    settle(run);
    if (step % kRun < kRun - 1) return;
    const Ints widened = Ints(_mm256_madd_epi16(__m256i(run), _mm256_set1_epi16(1)));
    sum = step < kRun ? widened : sum + widened;
    settle(sum);
  }
};

#else

constexpr bool kDotTakesAnyByte = true;

template <int kLargest, int kSteps>
struct ByteDot {
  static constexpr int kBurst = 1;
  Ints sum{};
  INLINE void add(int, Words weights, Words x) {
    using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
    const Shorts even = Shorts(Pairs(weights) & 255) * (Shorts(Pairs(x) << 8) >> 8);
    const Shorts odd = Shorts(Pairs(weights) >> 8) * (Shorts(x) >> 8);
    const auto both = [](Shorts p) { return (Ints(Words(p) << 16) >> 16) + (Ints(p) >> 16); };
    sum += both(even) + both(odd);
  }
};

#endif

// The largest of the bounds that ByteDot treats as it does `largest`: formats then share code.
constexpr int widest_like(int largest, int steps) {
  if (kDotTakesAnyByte || largest == kSignedBytes) return kSignedBytes;
  return largest <= 128 / steps ? 128 / steps : largest <= 64 ? 64 : 127;
}

// Transposes the 4 x 4 lanes that the four vectors have in each quad.
INLINE void transpose_quads(Words* v) {
  const Words low01 = pick_lanes<0, 1, 0, 1>(v[0], v[1]),
              high01 = pick_lanes<2, 3, 2, 3>(v[0], v[1]);
  const Words low23 = pick_lanes<0, 1, 0, 1>(v[2], v[3]),
              high23 = pick_lanes<2, 3, 2, 3>(v[2], v[3]);
  v[0] = pick_lanes<0, 2, 0, 2>(low01, low23);
  v[1] = pick_lanes<1, 3, 1, 3>(low01, low23);
  v[2] = pick_lanes<0, 2, 0, 2>(high01, high23);
  v[3] = pick_lanes<1, 3, 1, 3>(high01, high23);
}

// Lane l of out[i] is the i-th word at of_lane(l).
template <class Address>
INLINE void load_columns(Address of_lane, Words* out) {
  UNROLL for (int i = 0; i < 4; ++i) {
    out[i] = load_quads([&](int quad) INLINED { return of_lane(4 * quad + i); });
  }
  transpose_quads(out);
}

// The same where each quad's four lanes read adjacent bytes, from of_quad(quad).
template <class Address>
INLINE void load_adjacent_columns(Address of_quad, Words* out) {
#if defined(__AVX512F__)
  const auto pick = [](Words a, Words b, auto index) INLINED {
    return Words(_mm512_permutex2var_epi32(__m512i(a), __m512i(lane_words(index)), __m512i(b)));
  };
  UNROLL for (int i = 0; i < 4; i += 2) {
    const auto two_columns = [&](int quad) INLINED {
      return pick(load<Words>(of_quad(quad)), load<Words>(of_quad(quad + 1)),
                  [&](int lane) INLINED { return lane % 8 * 4 + lane / 8 + i; });
    };
    const __m512i early = __m512i(two_columns(0)), late = __m512i(two_columns(2));
    out[i] = Words(_mm512_shuffle_i32x4(early, late, 0x44));
    out[i + 1] = Words(_mm512_shuffle_i32x4(early, late, 0xEE));
  }
#else
  load_columns([&](int lane) INLINED { return of_quad(lane / 4) + lane % 4 * 16; }, out);
#endif
}

// Calls put(i, column) for each i, where lane l of the column is the i-th word at of_lane(l).
template <class Address, class Put>
INLINE void transpose_square(Address of_lane, Put put) {
  UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    Words four[4];
    load_columns(
        [&](int lane)
            INLINED { return reinterpret_cast<const uint8_t*>(of_lane(lane)) + 16 * quad; },
        four);
    UNROLL for (int i = 0; i < 4; ++i) put(4 * quad + i, four[i]);
  }
}

template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
  if constexpr (kQuads == 4) x = combine(x, swap_quads(x, 2));
  x = combine(x, swap_quads(x, 1));
  x = combine(x, Floats(pick_lanes<2, 3, 0, 1>(Words(x), Words(x))));
  return combine(x, Floats(pick_lanes<1, 0, 3, 2>(Words(x), Words(x))))[0];
}

INLINE float sum_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) INLINED { return a + b; });
}
INLINE float max_lane(Floats x) {
  return reduce(x, [](Floats a, Floats b) INLINED { return max(a, b); });
}

// Calls f.operator()<count>(), for a count from 1 to kMost.
template <int kMost, class Fn>
INLINE void with_constant(int count, Fn f) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, f);
  }
  f.template operator()<kMost>();
}

}  // namespace windlass::WINDLASS_ISA
