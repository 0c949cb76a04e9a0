// Writing and reading the tables of KV pages. engine/kernels/cache_mode.py defines the rounding.
//
// A quantised table is a float16 scale for each slot, and then its levels in the order of a float16
// table's values. Eight bits are int8. Fewer lie in planes of 4, 2 and 1 bits, low bits first. A
// plane of n bytes has element e in byte e % n, as field e / n, so that whole vectors unpack with a
// shift and a mask. Slots may thus share bytes: only one thread at a time may write to a table.
// An anchored table ends with a float16 share for each slot, and the anchor in float16.
#pragma once

#include "csrc/attention_kernels.h"
#include "csrc/isa/hadamard.h"

namespace windlass::WINDLASS_ISA {

struct Table {
  uint8_t* data;
  int size, bits;
  bool transposed;  // [size][kPageTokens], and not [kPageTokens][size]
  bool anchored = false;

  INLINE bool quantised() const { return bits < 16; }
  INLINE Half* halves() const { return reinterpret_cast<Half*>(data); }
  INLINE uint8_t* planes() const { return data + kPageTokens * sizeof(Half); }
  INLINE Half* shares() const { return reinterpret_cast<Half*>(data + table_bytes(size, bits)); }
  INLINE Half* anchor() const { return shares() + kPageTokens; }
  INLINE int top() const { return min((1 << bits) - 1, 254); }
};

INLINE uint8_t* page_at(const KvHead& kv, int position) {
  return reinterpret_cast<uint8_t*>(kv.first_page +
                                    kv.pages[position / kPageTokens] * kv.page_stride);
}

INLINE Table keys_at(const KvHead& kv, int position) {
  return {page_at(kv, position), kv.key_columns(), kv.key_bits, true, kv.anchored};
}

INLINE Table values_at(const KvHead& kv, int position) {
  return {page_at(kv, position) + kv.key_bytes(), kv.value_columns(), kv.value_bits, false};
}

// Between a key or query as it is, and as the tables have it. Either way.
INLINE void spread_key(const KvHead& kv, float* key) {
  const int shared = kv.key_size - kv.key_columns();
  if (shared && kv.value_bits < 16) hadamard(key, shared);
  if (kv.key_columns() && kv.key_bits < 16) hadamard(key + shared, kv.key_columns());
}

INLINE void spread_value(const KvHead& kv, float* value) {
  if (kv.value_bits < 16) hadamard(value, kv.value_size);
}

INLINE Floats floats_at(const Half* from) { return to_floats(load<Halves>(from)); }
INLINE Floats floats_at(const int8_t* from) {
#if defined(X86)
  return to_floats(
      Ints(X86(cvtepi8_epi32)(kLanes == 16 ? load<__m128i>(from) : _mm_loadu_si64(from))));
#else
  return each_lane<Floats>([&](int lane) INLINED { return float(from[lane]); });
#endif
}

INLINE Floats clamp(Floats x, float least, float most) {
  return x > most ? splat(most) : x < least ? splat(least) : x;
}
INLINE Halves saturated_halves(Floats x) { return to_halves(clamp(x, -65504.0f, 65504.0f)); }

// Some columns of one slot, whose bits from `low` lie at `shift` in every `stride`th byte.
struct Fields {
  uint8_t* bytes;
  int first, count, low, shift;
  uint8_t mask;
};

template <class Visit>
INLINE void each_run_of_fields(const Table& table, int slot, Visit visit) {
  const int size = table.size;
  for (int width = 8, low = 0; width; low += table.bits & width, width /= 2) {
    if (!(table.bits & width)) continue;
    uint8_t* plane = table.planes() + low * size * kPageTokens / 8;
    const uint8_t mask = (1 << width) - 1;
    if (table.transposed) {
      for (int shift = 0; shift < 8; shift += width) {
        const Fields run{plane + slot, shift * size / 8, width * size / 8, low, shift, mask};
        visit.template operator()<kPageTokens>(run);
      }
    } else {
      const int slots = width * kPageTokens / 8;
      const Fields run{plane + slot % slots * size, 0, size, low, slot / slots * width, mask};
      visit.template operator()<1>(run);
    }
  }
}

// A slot's codes are its levels, from 0, except that with eight bits they are int8.
inline void put_codes(const Table& table, int slot, const uint8_t* __restrict codes) {
  each_run_of_fields(table, slot, [&]<int kStride>(const Fields run) INLINED {
    const uint8_t others = ~(run.mask << run.shift);
    for (int i = 0; i < run.count; ++i) {
      uint8_t& byte = run.bytes[i * kStride];
      byte = (byte & others) | (codes[run.first + i] >> run.low & run.mask) << run.shift;
    }
  });
}

inline void get_codes(const Table& table, int slot, uint8_t* __restrict codes) {
  __builtin_memset(codes, 0, table.size);
  each_run_of_fields(table, slot, [&]<int kStride>(const Fields run) INLINED {
    for (int i = 0; i < run.count; ++i) {
      codes[run.first + i] |= (run.bytes[i * kStride] >> run.shift & run.mask) << run.low;
    }
  });
}

// Leaves in `x` what its share of the anchor does not explain.
inline void subtract_anchor(const Table& table, int slot, float* x) {
  Floats products{}, squares{};
  for (int i = 0; i < table.size; i += kLanes) {
    if (slot == 0) store(table.anchor() + i, saturated_halves(load<Floats>(x + i)));
    const Floats anchor = floats_at(table.anchor() + i);
    products = fma(anchor, load<Floats>(x + i), products);
    squares = fma(anchor, anchor, squares);
  }
  const Halves share = saturated_halves(splat(sum_lanes(products) / (sum_lanes(squares) + 1e-30f)));
  table.shares()[slot] = share[0];
  for (int i = 0; i < table.size; i += kLanes) {
    store(x + i, load<Floats>(x + i) - to_floats(share) * floats_at(table.anchor() + i));
  }
}

inline void quantise_row(const Table& table, int slot, const float* row) {
  const int size = table.size, top = table.top();
  float x[kMaxLatentRow];
  __builtin_memcpy(x, row, size * sizeof(float));
  hadamard(x, size);
  if (table.anchored) subtract_anchor(table, slot, x);
  Floats peaks{}, squares{}, products{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats each = load<Floats>(x + i);
    peaks = max(max(each, -each), peaks);
    squares = fma(each, each, squares);
  }
  constexpr float kWidestSteps[] = {1.0f, 0.6f, 0.37f};  // for 2, 3 and 4 bits
  const float square = sum_lanes(squares), middle = 0.5f * top;
  float step = max_lane(peaks) / (middle + 0.5f);
  if (table.bits <= 4) {
    const float widest = kWidestSteps[table.bits - 2] * __builtin_sqrtf(square / size);
    step = step < widest ? step : widest;
  }
  const float inverse = 1 / (step + 1e-30f);
  uint8_t codes[kMaxLatentRow];
  for (int i = 0; i < size; i += kLanes) {
    const Floats each = load<Floats>(x + i);
    const Ints levels = nearest(clamp(each * inverse + middle, 0, top));
    products = fma(each, to_floats(levels) - middle, products);
    for (int lane = 0; lane < kLanes; ++lane) {
      codes[i + lane] = uint32_t(levels[lane]) - (table.bits == 8 ? 127 : 0);
    }
  }
  put_codes(table, slot, codes);
  const float scale = square / (sum_lanes(products) + 1e-30f) * (1 << (table.bits - 1));
  table.halves()[slot] = saturated_halves(splat(scale))[0];
}

inline void store_row(const Table& table, int slot, const float* row) {
  if (!table.size) return;
  if (table.quantised()) return quantise_row(table, slot, row);
  for (int i = 0; i < table.size; i += kLanes) {
    const Halves halves = saturated_halves(load<Floats>(row + i));
    if (!table.transposed) {
      store(table.halves() + slot * table.size + i, halves);
      continue;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      table.halves()[(i + lane) * kPageTokens + slot] = halves[lane];
    }
  }
}

inline void store_kv(const KvHead& kv, int position, const float* key, const float* value) {
  const int slot = position % kPageTokens;
  store_row(keys_at(kv, position), slot, key + kv.key_size - kv.key_columns());
  store_row(values_at(kv, position), slot, kv.latent ? key : value);
}

// What one of a quantised table's int8 is worth, at a scale of 1. Below eight bits they are odd.
INLINE float unit_of(const Table& table) { return 1.0f / (1 << min(table.bits, 7)); }

inline void dequantise_row(const Table& table, int slot, float* out) {
  uint8_t codes[kMaxLatentRow];
  get_codes(table, slot, codes);
  if (const int top = table.top(); table.bits < 8) {
    for (int i = 0; i < table.size; ++i) codes[i] = 2 * codes[i] - top;
  }
  const Floats scale = to_floats(Halves{} + table.halves()[slot]) * unit_of(table);
  for (int i = 0; i < table.size; i += kLanes) {
    store(out + i, floats_at(reinterpret_cast<const int8_t*>(codes) + i) * scale);
  }
}

inline void load_latent(const KvHead& kv, int position, float* out) {
  const Table rows = values_at(kv, position), turned = keys_at(kv, position);
  const int slot = position % kPageTokens;
  if (!rows.quantised()) {
    for (int i = 0; i < rows.size; i += kLanes) {
      store(out + i, floats_at(rows.halves() + slot * rows.size + i));
    }
    return;
  }
  dequantise_row(rows, slot, out);
  if (!turned.size) return;
  dequantise_row(turned, slot, out + rows.size);
  hadamard(out + rows.size, turned.size);
}

// Adjacent slots of `rows` rows that have an element for each slot.
template <class T>
INLINE void copy_slots(const T* from, int rows, int count, T* to) {
  for (int i = 0; i < rows; ++i, from += kPageTokens, to += kPageTokens) {
    for (int slot = 0; slot < count; ++slot) to[slot] = from[slot];
  }
}

inline void copy_rows(const Table& from, int slot, int count, const Table& to, int place) {
  const int size = from.size, bytes = size * from.bits / 8;
  if (!size) return;
  if (from.quantised()) copy_slots(from.halves() + slot, 1, count, to.halves() + place);
  if (from.transposed && from.quantised()) {
    copy_slots(from.planes() + slot, bytes, count, to.planes() + place);
  } else if (from.transposed) {
    copy_slots(from.halves() + slot, size, count, to.halves() + place);
  } else if (from.bits >= 8) {
    const int start = from.quantised() ? from.planes() - from.data : 0;
    __builtin_memcpy(to.data + start + place * bytes, from.data + start + slot * bytes,
                     count * bytes);
  } else {
    for (int i = 0; i < count; ++i) {
      uint8_t codes[kMaxLatentRow];
      get_codes(from, slot + i, codes);
      put_codes(to, place + i, codes);
    }
  }
}

inline void copy_kv(const KvHead& from, int position, int count, const KvHead& to, int place) {
  const int slot = position % kPageTokens, new_slot = place % kPageTokens;
  copy_rows(keys_at(from, position), slot, count, keys_at(to, place), new_slot);
  copy_rows(values_at(from, position), slot, count, values_at(to, place), new_slot);
}

template <int kBits>
[[gnu::noinline]] void unpack(const uint8_t* __restrict planes, int size, int8_t* __restrict out) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
  const int eighth = size * kPageTokens / 8;
  for (int i = 0; i < eighth; i += sizeof(Words)) {
    UNROLL for (int part = 0; part < 8; ++part) {
      Words doubled{};
      UNROLL for (int width = 4; width; width /= 2) {
        if (!(kBits & width)) continue;
        const int low = kBits & -2 * width, up = low + 1 - part / width * width;
        const Words bytes = load<Words>(planes + (low + part % width) * eighth + i);
        doubled |= (up < 0 ? bytes >> -up : bytes << up) & uint32_t((1 << width) - 1) * 0x01010101
                                                               << (low + 1);
      }
      store(out + part * eighth + i, Bytes(doubled) - uint8_t((1 << kBits) - 1));
    }
  }
}

// A table as the products read it: float16, or int8 with a scale for each slot.
class OpenTable {
 public:
  INLINE void open(const Table& table) {
    quantised_ = table.quantised();
    elements_ = table.data;
    if (!quantised_ || !table.size) return;
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      store(scales_ + slot, floats_at(table.halves() + slot) * unit_of(table));
    }
    for (int i = 0; table.anchored && i < kPageTokens + table.size; i += kLanes) {
      store(shares_ + i, floats_at(table.shares() + i));
    }
    elements_ = table.planes();
    if (table.bits == 8) return;
    with_constant<6>(table.bits - 1, [&]<int kLess>() INLINED {
      unpack<kLess + 1>(table.planes(), table.size, unpacked_);
    });
    elements_ = unpacked_;
  }

  // Calls visit(elements), with a pointer to Half or to int8_t.
  template <class Visit>
  INLINE void with_elements(Visit visit) const {
    if (quantised_) return visit(static_cast<const int8_t*>(elements_));
    visit(static_cast<const Half*>(elements_));
  }

  // Null for float16. Those of slots that were never written may be anything.
  INLINE const float* scales() const { return quantised_ ? scales_ : nullptr; }
  INLINE float row_scale(int slot) const { return scales_[slot]; }
  // Of an anchored table.
  INLINE const float* shares() const { return shares_; }
  INLINE const float* anchor() const { return shares_ + kPageTokens; }

 private:
  alignas(64) int8_t unpacked_[kMaxLatentRow * kPageTokens];
  float scales_[kPageTokens], shares_[kPageTokens + kMaxHeadSize];
  const void* elements_;
  bool quantised_;
};

}  // namespace windlass::WINDLASS_ISA
