#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include "csrc/bindings.h"
#include "csrc/convert/convert.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace windlass;

namespace {

template <class T>
using Line = nb::ndarray<nb::numpy, const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// Rows may lie apart.
template <class T>
using Grid = nb::ndarray<nb::numpy, T, nb::ndim<2>, nb::device::cpu>;
using In = const Grid<const uint8_t>&;
using Out = const Grid<uint8_t>&;

template <class T>
convert::Table<T> table(const Grid<T>& array) {
  if ((array.shape(1) > 1 && array.stride(1) != 1) || array.stride(0) < 0) {
    throw std::invalid_argument("each row must be contiguous");
  }
  return {array.data(), array.shape(0), array.shape(1), size_t(array.stride(0))};
}

template <auto kJoin>
bool join(In values, const Grid<const float>& scales, Out out) {
  return kJoin(table(values), table(scales), table(out));
}

}  // namespace

void bind_convert(nb::module_& module) {
  const auto out = "out"_a.noconvert();
  module.def("join_floats", join<convert::join_floats>, "values"_a, "scales"_a, out, WithoutGil());
  module.def("join_nibbles", join<convert::join_nibbles>, "values"_a, "scales"_a, out,
             WithoutGil());
  module.def(
      "join_mxfp4",
      [](In values, In scales, Out out) {
        return convert::join_mxfp4(table(values), table(scales), table(out));
      },
      "values"_a, "scales"_a, out, WithoutGil());
  module.def("amx_band_rows", convert::amx_band_rows, "bits"_a);
  module.def(
      "untile",
      [](In bands, const Line<float>& scales, int bits, size_t top, size_t left, Out out) {
        return convert::untile(table(bands), {scales.data(), scales.size()}, bits, top, left,
                               table(out));
      },
      "bands"_a, "row_scales"_a, "bits"_a, "top"_a, "left"_a, out, WithoutGil());
  module.def(
      "recode",
      [](std::string_view from, const Line<int32_t>& codebook, In data, size_t columns,
         std::string_view to, Out out) {
        return convert::recode(from, {codebook.data(), codebook.size()}, table(data), columns, to,
                               table(out));
      },
      "source"_a, "codebook"_a, "data"_a, "columns"_a, "target"_a, out, WithoutGil());
}
