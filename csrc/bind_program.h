// What the files that bind ops share.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <array>
#include <functional>

#include "csrc/bindings.h"
#include "csrc/ops/ops.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace windlass;

// Never converted: a program must see later writes to the caller's own array.
template <class T, size_t kAxes>
using Array = nb::ndarray<nb::numpy, T, nb::ndim<kAxes>, nb::c_contig, nb::device::cpu>;
using InArray = Array<const float, 2>;
using OutArray = Array<float, 2>;
using Indices = Array<const int32_t, 1>;
using FloatVector = Array<const float, 1>;
using OptionalVector = std::optional<FloatVector>;

consteval auto operator""_array(const char* name, size_t) { return nb::arg(name).noconvert(); }

template <class T>
Rows<T> rows(const Array<T, 2>& array) {
  return {array.data(), static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1))};
}

template <class T>
std::span<T> span(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

inline Vector span(const OptionalVector& array) { return array ? span(*array) : Vector(); }

template <class T>
Rows<T> rows(const std::optional<Array<T, 2>>& array) {
  return array ? rows(*array) : Rows<T>{};
}

inline Input angles(const InArray& rotation, int first, int count) {
  require(first >= 0 && count >= 0 && size_t(first) + count <= rotation.shape(1),
          "the heads' angles must lie within the batch's");
  return rows(rotation).columns(first, count);
}

// These two hold the arrays that their matrices point into.
struct HeldMatrix {
  Matrix matrix;
  Array<const uint8_t, 1> data;
  Indices codebook;
};

using ExpertVectors = std::array<std::optional<InArray>, 4>;
struct HeldBank {
  ExpertBank bank;
  std::vector<HeldMatrix> matrices;
  ExpertVectors vectors;
};

// A list of ops, which runs without Python. Each holds the arrays that it uses.
struct Program {
  Processor& cpu;
  std::vector<std::function<void(Processor&)>> ops{};
};

template <class T>
auto as_argument(const T& given) {
  if constexpr (std::is_arithmetic_v<T>) {
    return given;
  } else if constexpr (requires { rows(given); }) {
    return rows(given);
  } else {
    return span(given);
  }
}

// Appends an op that takes just these numbers and arrays.
template <auto kOp, class... Given>
void record(Program& program, Given... given) {
  program.ops.emplace_back([=](Processor& cpu) { kOp(cpu, as_argument(given)...); });
}
