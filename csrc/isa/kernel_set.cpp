// Compiled once for each instruction set. A new format is a decoder and a row of kFormats.
#include "csrc/isa/formats/codebooks.h"
#include "csrc/isa/formats/floats.h"
#include "csrc/isa/formats/k_blocks.h"
#include "csrc/isa/formats/small_blocks.h"
#include "csrc/isa/rows.h"
#include "csrc/isa/stream.h"
#include "csrc/isa/tiles.h"
#include "csrc/streaming.h"

#if defined(__AVX512BF16__)
#define ROUNDS_ON_VECTORS
#include "csrc/isa/half_operands.h"
#include "csrc/isa/rounded_tiles.h"
#elif defined(__AVX512F__) || !defined(__AVX2__)
#define WITH_AMX
#include "csrc/isa/amx_bytes.h"
#include "csrc/isa/half_operands.h"
#endif

namespace windlass::WINDLASS_ISA {

// Each is compiled by itself.
extern const ActivationKernels kActivationKernels;
extern const AttentionKernels kAttentionKernels;
extern const RecurrentKernels kRecurrentKernels;
extern const TrellisKernels kTrellisKernels;

namespace {

template <class Format, class Piece, class Tile>
void multiply(const Matrix& matrix, const Product& product) {
  if constexpr (kTuned) {
    if (product.tokens == 1) return stream_rows<Format, Piece, 1>(matrix, product);
  }
  constexpr int kMostTokens = kTuned ? 2 * kMaxStreamTokens : kMaxStreamTokens;
  const size_t input_bytes =
      Format::kQuantised ? quantised_bytes(matrix.columns) : matrix.columns * sizeof(float);
  if (product.tokens <= kMaxStreamTokens ||
      (product.tokens <= kMostTokens && product.tokens * input_bytes <= kCachedInputBytes)) {
    stream_rows<Format, Piece, kMostTokens>(matrix, product);
  } else {
    multiply_tiles<Format, Tile>(matrix, product);
  }
}

template <class Format>
void dequantise_levels(const Matrix& matrix, int row, float* out) {
  constexpr bool kSigned = Format::kLargest == kSignedBytes && !kDotTakesAnyByte;
  for (int chunk = 0; chunk < chunks_of(matrix.columns); ++chunk) {
    typename Format::Result decoded;
    decode_chunk_to_memory<Format>(matrix, matrix.data + row * matrix.row_bytes, chunk, decoded);
    const int groups = min(kLanes, matrix.columns / kGroup - chunk * kLanes);
    _Pragma("GCC unroll 1") for (int i = 0; i < kGroup; ++i) {
      const Words top = decoded.levels[i / 4] << (24 - i % 4 * 8);
      const int part = i * Format::kParts / kGroup;
      const Floats level = kSigned ? to_floats(Ints(top) >> 24) : to_floats(top >> 24);
      const Floats weights = fma(level, decoded.scale[part], decoded.offset[part]);
      for (int group = 0; group < groups; ++group) {
        out[chunk * kChunk + group * kGroup + i] = weights[group];
      }
    }
  }
}

// Any number of columns.
template <class Format>
void dequantise_floats(const Matrix& matrix, int row, float* out) {
  const uint8_t* from = matrix.data + row * matrix.row_bytes;
  const int whole = matrix.columns / kLanes * kLanes, rest = matrix.columns - whole;
  for (int i = 0; i < whole; i += kLanes) store(out + i, float_weights<Format>(from, i));
  if constexpr (Format::kBlockWeights == 1) {
    uint8_t bytes[sizeof(Floats)] = {};
    __builtin_memcpy(bytes, from + whole * Format::kBlockBytes, rest * Format::kBlockBytes);
    const Floats weights = Format::decode(bytes, 0);
    __builtin_memcpy(out + whole, &weights, rest * sizeof(float));
  }
}

template <class Format>
constexpr FormatKernels row(const char* name) {
  FormatKernels kernels{name,
                        Format::kBlockWeights,
                        Format::kBlockBytes,
                        Format::kCodebookEntries,
                        Format::kQuantised,
                        nullptr,
                        nullptr};
  if constexpr (Format::kQuantised) {
    kernels.multiply = multiply<Format, QuantisedPiece<Format>, IntegerTileFor<Format>>;
    kernels.dequantise = dequantise_levels<Format>;
  } else {
    kernels.multiply = multiply<Format, FloatPiece<Format>, FloatTile>;
    kernels.dequantise = dequantise_floats<Format>;
  }
#if defined(WITH_AMX)
  kernels.multiply_packed = multiply_as_halves<Format>;
  kernels.packing = &kPacking<HalfActivations<Format::kQuantised>>;
#elif defined(ROUNDS_ON_VECTORS)
  if constexpr (!Format::kQuantised) {
    kernels.multiply_packed = multiply_as_halves<Format>;
    kernels.packing = &kPacking<HalfActivations<false>>;
  } else if constexpr (Format::kBlockWeights == RoundedTile::kBlock) {
    using WithinRange = std::conditional_t<std::is_same_v<Format, Q4_K>, Q4_KAs<true>, Format>;
    kernels.multiply_packed = multiply_tiles<WithinRange, RoundedTile>;
    kernels.packing = &kRoundedPacking;
  }
#endif
  return kernels;
}

// Q4_128 with one scale for each aligned 512 weights of a row.
constexpr FormatKernels with_shared_scales(FormatKernels kernels) {
#if defined(WITH_AMX)
  kernels.multiply_packed = multiply_as_bytes;
  kernels.packing = &kPacking<ByteOperands>;
#endif
  return kernels;
}

constexpr FormatKernels kFormats[] = {
    row<F32>("F32"),         row<F16>("F16"),       row<BF16>("BF16"),
    row<Q8_0>("Q8_0"),       row<Q4_0>("Q4_0"),     row<Q4_1>("Q4_1"),
    row<Q5_0>("Q5_0"),       row<Q5_1>("Q5_1"),     row<Q2_K>("Q2_K"),
    row<Q3_K>("Q3_K"),       row<Q4_K>("Q4_K"),     row<Q5_K>("Q5_K"),
    row<Q6_K>("Q6_K"),       row<IQ1_S>("IQ1_S"),   row<IQ1_M>("IQ1_M"),
    row<IQ2_XXS>("IQ2_XXS"), row<IQ2_XS>("IQ2_XS"), row<IQ2_S>("IQ2_S"),
    row<IQ3_XXS>("IQ3_XXS"), row<IQ3_S>("IQ3_S"),   row<IQ4_NL>("IQ4_NL"),
    row<IQ4_XS>("IQ4_XS"),   row<MXFP4>("MXFP4"),   row<NVFP4>("NVFP4"),
    row<F8_128>("F8_128"),   row<Q4_128>("Q4_128"), with_shared_scales(row<Q4_128>("Q4_512")),
};

constexpr KernelSet kernel_set(const char* name, bool rounds) {
  return {
      .name = name,
      .formats = kFormats,
      .format_count = sizeof kFormats / sizeof kFormats[0],
      .quantised_bytes = quantised_bytes,
      .quantise = quantise,
      .rms_norm = rms_norm,
      .swiglu = swiglu,
      .scale_into = scale_into,
      .rotate = rotate,
      .activation = &kActivationKernels,
      .attention = &kAttentionKernels,
      .recurrent = &kRecurrentKernels,
      .trellis = &kTrellisKernels,
      .rounds = rounds,
  };
}

}  // namespace

#define QUOTED(name) #name
#define NAME_OF(isa) QUOTED(isa)

#if defined(ROUNDS_ON_VECTORS)
const KernelSet kKernels = kernel_set(NAME_OF(WINDLASS_ISA), true);
#else
const KernelSet kKernels = kernel_set(NAME_OF(WINDLASS_ISA), false);
#endif

#if defined(WITH_AMX)
const KernelSet kKernelsWithAmx = kernel_set(kTuned ? "amx" : "plain_amx", true);
#endif

}  // namespace windlass::WINDLASS_ISA
