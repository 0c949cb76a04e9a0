// Floats to blocks. Both builds give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace windlass::convert {

struct Encoder {
  const char* name;
  size_t block_weights;
  size_t block_bytes;
  bool (*encode)(const float* weights, size_t blocks, uint8_t* out);
};
constexpr int kEncoderCount = 5;

namespace plain {
extern const Encoder kEncoders[kEncoderCount];
}
namespace avx2 {
extern const Encoder kEncoders[kEncoderCount];
}

}  // namespace windlass::convert
