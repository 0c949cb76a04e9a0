// Conversions of weights on their way from a file to memory. Each runs on the caller's thread, and
// returns false if it met a number that is not finite or that the result's scales cannot hold.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace windlass::convert {

template <class T>
struct Table {
  T* data;
  size_t rows;
  size_t columns;
  size_t stride;

  T* operator[](size_t row) const { return data + row * stride; }
};
using Input = Table<const uint8_t>;
using Output = Table<uint8_t>;
using Scales = Table<const float>;  // one for each block of the output

// e4m3 values to F8_128. A partial last block is filled with zeros.
bool join_floats(Input values, Scales scales, Output out);

// Nibbles in the order of their weights, to Q4_0 or Q4_128.
bool join_nibbles(Input values, Scales scales, Output out);

// e2m1 nibbles in the order of their weights, and a byte of e8m0 for each 32, to MXFP4.
bool join_mxfp4(Input values, Input scales, Output out);

// KTransformers orders its AMX tiles in bands of this many rows. The last band may be shorter.
constexpr size_t amx_band_rows(int bits) { return bits == 4 ? 128 : 64; }

// From whole bands, the window that starts at `top` and `left`: 4 bits to Q4_128, 8 to Q8_0.
bool untile(Input bands, std::span<const float> row_scales, int bits, size_t top, size_t left,
            Output out);

// Any format that the kernels decode to F32, BF16, Q8_0, Q4_0 or Q4_K.
bool recode(std::string_view from, std::span<const int32_t> codebook, Input data, size_t columns,
            std::string_view to, Output out);

}  // namespace windlass::convert
