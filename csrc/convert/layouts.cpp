// Layouts that keep scales apart from values. No level changes here. SSE2 keeps up with memory.
#include <emmintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "csrc/convert/convert.h"
#include "csrc/convert/half.h"

namespace windlass::convert {
namespace {

void require(bool fits) {
  if (!fits) throw std::invalid_argument("the arrays do not fit the layout");
}

__m128i load(const void* at) { return _mm_loadu_si128(static_cast<const __m128i*>(at)); }
void store(void* at, __m128i bytes) { _mm_storeu_si128(static_cast<__m128i*>(at), bytes); }
__m128i each(int byte) { return _mm_set1_epi8(char(byte)); }
__m128i low_nibbles(__m128i bytes) { return bytes & each(15); }
__m128i high_nibbles(__m128i bytes) { return low_nibbles(_mm_srli_epi16(bytes, 4)); }
// 32 levels as in Q4_0.
__m128i group(__m128i first, __m128i second) { return first | _mm_slli_epi16(second, 4); }
__m128i group_in_order(const uint8_t* nibbles) {
  const __m128i even = low_nibbles(load(nibbles)), odd = high_nibbles(load(nibbles));
  return group(_mm_unpacklo_epi8(even, odd), _mm_unpackhi_epi8(even, odd));
}

// A band is cut into slabs of columns, a slab into strips of rows, and a strip into pairs of tiles,
// one below the other. A tile has the first four bytes of each of its rows, then the next four.
constexpr size_t kSlabColumns = 3584, kStripRows = 32, kTileRows = 16, kTileRowBytes = 64;

template <int kBits>
bool untile_bands(Input bands, const float* row_scales, size_t top, size_t left, Output out) {
  constexpr size_t kBand = amx_band_rows(kBits), kSlab = kSlabColumns * kBits / 8;
  constexpr size_t kInBlock = kBits == 4 ? 64 : 32, kOutBlock = 2 + kInBlock;
  const size_t first = left * kBits / 8, end = first + out.columns / kOutBlock * kInBlock;
  require(bands.rows % kStripRows == 0 && bands.columns % kTileRowBytes == 0 &&
          bands.stride == bands.columns && top + out.rows <= bands.rows && end <= bands.columns &&
          first % kInBlock == 0 && out.columns % kOutBlock == 0);
  bool in_range = true;
  for (size_t row = top; row < top + out.rows; ++row) {
    const size_t band = row / kBand * kBand, band_rows = std::min(kBand, bands.rows - band);
    const size_t strip = (row - band) / kStripRows * kStripRows;
    const uint8_t* start = bands[band] + row % kStripRows / kTileRows * kTileRows * kTileRowBytes +
                           row % kTileRows * 4;
    // A 4-bit level counts as the high nibble of an int8.
    uint8_t scale[2];
    in_range &= store_scale(row_scales[row] * (kBits == 4 ? 16 : 1), scale);
    uint8_t* to = out[row - top];
    for (size_t byte = first; byte < end; byte += kInBlock, to += kOutBlock) {
      const size_t slab = byte / kSlab * kSlab, within = byte % kTileRowBytes;
      const uint8_t* from = start + slab * band_rows +
                            strip * std::min(kSlab, bands.columns - slab) +
                            (byte - within - slab) * kStripRows + within * kTileRows;
      const auto sixteen = [&](int index) {
        int32_t words[4];
        for (int i = 0; i < 4; ++i) std::memcpy(words + i, from + (4 * index + i) * 64, 4);
        return _mm_setr_epi32(words[0], words[1], words[2], words[3]);
      };
      std::memcpy(to, scale, 2);
      for (int i = 0; i < 2; ++i) {
        if constexpr (kBits == 8) {
          store(to + 2 + 16 * i, sixteen(i));
        } else {
          // Two's complement, with the first 64 weights in the low nibbles.
          const __m128i a = sixteen(2 * i) ^ each(0x88), b = sixteen(2 * i + 1) ^ each(0x88);
          store(to + 2 + 16 * i, group(low_nibbles(a), low_nibbles(b)));
          store(to + 34 + 16 * i, group(high_nibbles(a), high_nibbles(b)));
        }
      }
    }
  }
  return in_range;
}

}  // namespace

bool join_floats(Input values, Scales scales, Output out) {
  constexpr size_t kBlock = 128;
  require(values.rows == out.rows && scales.rows == out.rows &&
          scales.columns == (values.columns + kBlock - 1) / kBlock &&
          out.columns == scales.columns * (4 + kBlock));
  bool in_range = true;
  __m128i undefined = each(0);
  for (size_t row = 0; row < out.rows; ++row) {
    for (size_t block = 0; block < scales.columns; ++block) {
      const uint8_t* from = values[row] + block * kBlock;
      uint8_t padded[kBlock];
      if (const size_t count = values.columns - block * kBlock; count < kBlock) {
        std::fill(std::copy_n(from, count, padded), padded + kBlock, 0);
        from = padded;
      }
      uint8_t* to = out[row] + block * (4 + kBlock);
      in_range &= std::isfinite(scales[row][block]);
      std::memcpy(to, scales[row] + block, 4);
      for (size_t i = 0; i < kBlock; i += 16) {
        const __m128i codes = load(from + i);
        undefined |= _mm_cmpeq_epi8(codes | each(0x80), each(0xFF));
        store(to + 4 + i, codes);
      }
    }
  }
  return in_range && !_mm_movemask_epi8(undefined);
}

bool join_nibbles(Input values, Scales scales, Output out) {
  require(values.rows == out.rows && scales.rows == out.rows && scales.columns > 0 &&
          values.columns % (16 * scales.columns) == 0 &&
          out.columns == values.columns + 2 * scales.columns);
  const size_t block_bytes = values.columns / scales.columns;
  bool in_range = true;
  for (size_t row = 0; row < out.rows; ++row) {
    const uint8_t* from = values[row];
    uint8_t* to = out[row];
    for (size_t block = 0; block < scales.columns; ++block) {
      in_range &= store_scale(scales[row][block], to);
      to += 2;
      for (size_t i = 0; i < block_bytes; i += 16, from += 16, to += 16) {
        store(to, group_in_order(from));
      }
    }
  }
  return in_range;
}

bool join_mxfp4(Input values, Input scales, Output out) {
  require(values.rows == out.rows && scales.rows == out.rows &&
          values.columns == 16 * scales.columns && out.columns == 17 * scales.columns);
  bool in_range = true;
  for (size_t row = 0; row < out.rows; ++row) {
    const uint8_t *from = values[row], *exponents = scales[row];
    uint8_t* to = out[row];
    for (size_t block = 0, blocks = scales.columns; block < blocks; ++block) {
      in_range &= exponents[block] != 0xFF;  // NaN
      to[17 * block] = exponents[block];
      store(to + 17 * block + 1, group_in_order(from + 16 * block));
    }
  }
  return in_range;
}

bool untile(Input bands, std::span<const float> row_scales, int bits, size_t top, size_t left,
            Output out) {
  require((bits == 4 || bits == 8) && row_scales.size() == bands.rows);
  return (bits == 4 ? untile_bands<4> : untile_bands<8>)(bands, row_scales.data(), top, left, out);
}

}  // namespace windlass::convert
