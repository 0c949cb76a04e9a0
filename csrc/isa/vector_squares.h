// The SquareSums of amx.h, for bfloat16 on vectors. Included by squares.h.
#pragma once

namespace windlass::WINDLASS_ISA {

class SquareSums {
 public:
  static constexpr int kSide = 2 * kLanes;

  INLINE void begin(const void* earlier, size_t stride, bool wide) {
    earlier_ = static_cast<const uint8_t*>(earlier);
    earlier_stride_ = stride;
    wide_ = wide;
  }

  template <Factors kFactors, class Meanwhile>
  INLINE void add(const Words* left, size_t left_stride, const Words* right, size_t right_stride,
                  int steps, Meanwhile meanwhile) {
    static_assert(kFactors == kBfloat16);
    with_constant<2>(wide_ ? 2 : 1, [&]<int kAcross>() INLINED {
      constexpr int kRows = kLanes / kAcross, kPasses = kSide / kRows;
      for (int pass = 0, step = 0; pass < kPasses; ++pass) {
        for (; step * kPasses < (pass + 1) * steps; ++step) meanwhile(step);
        add_rows<kRows, kAcross>(pass * kRows, left + pass * kRows * left_stride, left_stride,
                                 right, right_stride, steps * kLanes);
      }
    });
    begin(sums_, sizeof sums_[0], wide_);
  }

  INLINE void end(void* out, size_t stride) const {
    for (int r = 0; r < kSide; ++r) {
      auto* row = static_cast<uint8_t*>(out) + r * stride;
      store(row, sums_[r][0]);
      if (wide_) store(row + sizeof(Floats), sums_[r][1]);
    }
  }

 private:
  template <int kRows, int kAcross>
  [[gnu::noinline]] void add_rows(int first, const Words* left, size_t left_stride,
                                  const Words* right, size_t right_stride, int pairs) {
    Floats sums[kRows][kAcross];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kAcross; ++v) {
        const size_t at = (first + r) * earlier_stride_ + v * sizeof(Floats);
        sums[r][v] = earlier_ ? load<Floats>(earlier_ + at) : Floats{};
      }
    }
    _Pragma("GCC unroll 2") for (size_t pair = 0; pair < size_t(pairs); ++pair) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        const auto* row = reinterpret_cast<const uint32_t*>(left + r * left_stride);
        const Words factor = splat_word(row + pair);
        UNROLL for (int v = 0; v < kAcross; ++v) {
          sums[r][v] = add_half_pairs(sums[r][v], factor, right[v * right_stride + pair]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kAcross; ++v) sums_[first + r][v] = sums[r][v];
    }
  }

  Floats sums_[kSide][2];
  const uint8_t* earlier_ = nullptr;
  size_t earlier_stride_ = 0;
  bool wide_ = false;
};

}  // namespace windlass::WINDLASS_ISA
