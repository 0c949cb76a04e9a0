#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include "csrc/bind_program.h"
#include "csrc/ops/residuals.h"

namespace {

// A layer's input, its result and the streams' shares of that.
using StartArrays = std::array<OutArray, 3>;

LayerStart start_of(const StartArrays& arrays, bool echo) {
  return {rows(arrays[0]), rows(arrays[1]), rows(arrays[2]), echo};
}

}  // namespace

void bind_residuals(nb::module_& module) {
  module.def(
      "gather_rows",
      [](Processor& cpu, const std::vector<const platform::FileMapping*>& files,
         const Indices& which, const Array<const int64_t, 1>& offsets,
         const Array<uint8_t, 2>& out) {
        gather_rows(cpu, files, span(which), span(offsets), rows(out));
      },
      "processor"_a, "files"_a, "which"_array, "offsets"_array, "out"_array, WithoutGil());

  nb::borrow<nb::class_<Program>>(nb::type<Program>())
      .def("norm_runs", record<norm_runs, InArray, int, FloatVector, float, OutArray>, "x"_array,
           "runs"_a, "weight"_array, "eps"_a, "out"_array)
      .def("take_columns", record<take_columns, InArray, int, float, OutArray>, "x"_array,
           "first"_a, "silu_scale"_a, "out"_array)
      .def(
          "blend",
          [](Program& program, OutArray normed, InArray gates, InArray logits, StartArrays start,
             bool echo) {
            program.ops.emplace_back([=](Processor& cpu) {
              blend(cpu, rows(normed), rows(gates), rows(logits), start_of(start, echo));
            });
          },
          "normed"_array, "gates"_array, "logits"_array, "start"_array, "echo"_a)
      .def(
          "collapse",
          [](Program& program, InArray streams, InArray logits, int count, int rounds, float eps,
             std::array<FloatVector, 3> vectors, float norm_eps, StartArrays start, bool echo) {
            program.ops.emplace_back([=](Processor& cpu) {
              const auto& [scales, bias, norm] = vectors;
              const HyperMix mix{count,      rounds,     eps,     span(scales),
                                 span(bias), span(norm), norm_eps};
              collapse(cpu, rows(streams), rows(logits), mix, start_of(start, echo));
            });
          },
          "streams"_array, "logits"_array, "count"_a, "rounds"_a, "eps"_a, "vectors"_array,
          "norm_eps"_a, "start"_array, "echo"_a)
      .def("spread", record<spread, InArray, InArray, OutArray>, "result"_array, "shares"_array,
           "streams"_array)
      .def(
          "add_ngrams",
          [](Program& program, InArray projected, std::array<FloatVector, 4> vectors, int dilation,
             float eps, OutArray states, Array<const int32_t, 2> passes, OutArray mixed,
             OutArray streams) {
            program.ops.emplace_back([=](Processor& cpu) {
              const auto& [key, query, value, taps] = vectors;
              const NgramWeights weights{span(key),  span(query), span(value),
                                         span(taps), dilation,    eps};
              add_ngrams(cpu, rows(projected), weights, rows(states), rows(passes), rows(mixed),
                         rows(streams));
            });
          },
          "projected"_array, "vectors"_array, "dilation"_a, "eps"_a, "states"_array, "passes"_array,
          "mixed"_array, "streams"_array);
}
