// AMX's tile registers, which each hold a Square, and SquareSums on them. Included by squares.h.
// The plain instruction set has the registers in software, with its own number of lanes.
#pragma once

namespace windlass::WINDLASS_ISA {

#if defined(__AVX512F__)

// In assembly, because the compilers' intrinsics do not all say that they touch memory.
class TileRegisters {
 public:
  INLINE TileRegisters() {
    static constexpr Shapes kSquares{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0" : "=m"(earlier_));
    asm volatile("ldtilecfg %0" : : "m"(kSquares));
  }
  // Some libraries configure a thread's tiles only once, and would crash without their shapes.
  INLINE ~TileRegisters() {
    if (earlier_.palette) {
      asm volatile("ldtilecfg %0" : : "m"(earlier_));
    } else {
      asm volatile("tilerelease");
    }
  }

  template <int kTile>
  INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  INLINE void fill(const void* from, size_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }
  // For data that should not push others out of the level-1 cache.
  template <int kTile>
  INLINE void fill_in_passing(const void* from, size_t stride) {
    asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kTile), "r"(from), "r"(stride)
                 : "memory");
  }
  template <int kTile>
  INLINE void spill(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }
  // sums[r][lane] gains left[r][k] . right[k][lane] for each k.
  template <Factors kFactors, int kSums, int kLeft, int kRight>
  INLINE void multiply() {
    if constexpr (kFactors == kInt8) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                   :
                   : "i"(kSums), "i"(kLeft), "i"(kRight));
    }
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, first_row, reserved[14];  // a palette of zero means that there are none
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  Shapes earlier_;
};

#else

class TileRegisters {
 public:
  template <int kTile>
  void clear() {
    for (Words& row : tiles_[kTile]) row = Words{};
  }
  template <int kTile>
  void fill(const void* from, size_t stride) {
    for (int r = 0; r < kLanes; ++r) {
      tiles_[kTile][r] = load<Words>(static_cast<const uint8_t*>(from) + r * stride);
    }
  }
  template <int kTile>
  void fill_in_passing(const void* from, size_t stride) {
    fill<kTile>(from, stride);
  }
  template <int kTile>
  void spill(void* to, size_t stride) {
    for (int r = 0; r < kLanes; ++r) {
      store(static_cast<uint8_t*>(to) + r * stride, tiles_[kTile][r]);
    }
  }
  template <Factors kFactors, int kSums, int kLeft, int kRight>
  void multiply() {
    for (int r = 0; r < kLanes; ++r) {
      for (int k = 0; k < kLanes; ++k) {
        add_products<kFactors>(Words{} + tiles_[kLeft][r][k], tiles_[kRight][k], tiles_[kSums][r]);
      }
    }
  }

 private:
  template <Factors kFactors>
  static void add_products(const Words& left, const Words& right, Words& sums) {
    if constexpr (kFactors == kInt8) {
      for (int up = 0; up < 32; up += 8) {
        sums += Words((Ints(left << up) >> 24) * (Ints(right << up) >> 24));
      }
    } else {
      sums = Words(Floats(sums) + Floats(left << 16) * Floats(right << 16) +
                   Floats(left & 0xFFFF0000) * Floats(right & 0xFFFF0000));
    }
  }

  Square tiles_[8];
};

#endif

// Two squares of sums down, and one or two across. The left factor lies in rows; the right one is a
// run of squares for each square across. Strides of factors count vectors.
class SquareSums {
 public:
  static constexpr int kSide = 2 * kLanes;

  // From zero, or else from floats whose rows are `stride` bytes apart.
  INLINE void begin(const void* earlier, size_t stride, bool wide) {
    wide_ = wide;
    each_square(stride, [&]<int kTile>(size_t at) INLINED {
      if (!earlier) return tiles_.clear<kTile>();
      tiles_.fill_in_passing<kTile>(static_cast<const uint8_t*>(earlier) + at, stride);
    });
  }

  // Calls meanwhile(step) after each step.
  template <Factors kFactors, class Meanwhile>
  INLINE void add(const Words* left, size_t left_stride, const Words* right, size_t right_stride,
                  int steps, Meanwhile meanwhile) {
    const size_t left_bytes = left_stride * sizeof(Words);
    for (int step = 0; step < steps; ++step) {
      tiles_.fill_in_passing<6>(right + step * kLanes, sizeof(Words));
      tiles_.fill<4>(left + step, left_bytes);
      tiles_.multiply<kFactors, 0, 4, 6>();
      tiles_.fill<5>(left + kLanes * left_stride + step, left_bytes);
      tiles_.multiply<kFactors, 1, 5, 6>();
      if (wide_) {
        tiles_.fill_in_passing<7>(right + right_stride + step * kLanes, sizeof(Words));
        tiles_.multiply<kFactors, 2, 4, 7>();
        tiles_.multiply<kFactors, 3, 5, 7>();
      }
      meanwhile(step);
    }
  }

  INLINE void end(void* out, size_t stride) {
    each_square(stride, [&]<int kTile>(size_t at) INLINED {
      tiles_.spill<kTile>(static_cast<uint8_t*>(out) + at, stride);
    });
  }

 private:
  template <class Visit>
  INLINE void each_square(size_t stride, Visit visit) {
    visit.template operator()<0>(0);
    visit.template operator()<1>(kLanes * stride);
    if (!wide_) return;
    visit.template operator()<2>(sizeof(Words));
    visit.template operator()<3>(kLanes * stride + sizeof(Words));
  }

  TileRegisters tiles_;
  bool wide_ = false;
};

}  // namespace windlass::WINDLASS_ISA
