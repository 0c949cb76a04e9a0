// The ops of sparse attention.
#include <nanobind/stl/array.h>

#include "csrc/bind_program.h"
#include "csrc/ops/compressed_attention.h"

namespace {

// One layer's pooled keys, as a step sees them.
struct HeldKeys {
  std::array<int, 4> sizes;
  std::array<int, 2> rotary;
  bool overlaps, interleaved;
  std::array<OptionalVector, 3> vectors;
  float eps;
  Array<Half, 2> pages;
  Indices index, sequence;
  Array<const int32_t, 2> page_table;
  InArray rotation;

  Pooling pooling() const {
    const auto [size, group, first_turned, turned] = sizes;
    const auto& [norm, norm_bias, gate_bias] = vectors;
    return {size,        group,      overlaps,        first_turned,    turned,
            interleaved, span(norm), span(norm_bias), span(gate_bias), eps};
  }
  Batch batch() const {
    return {span(index), span(sequence), rows(page_table), angles(rotation, rotary[0], rotary[1])};
  }
};

}  // namespace

void bind_sparse(nb::module_& module) {
  nb::class_<HeldKeys>(module, "PooledKeys")
      .def(nb::init<std::array<int, 4>, std::array<int, 2>, bool, bool,
                    std::array<OptionalVector, 3>, float, Array<Half, 2>, Indices, Indices,
                    Array<const int32_t, 2>, InArray>(),
           "sizes"_a, "rotary"_a, "overlaps"_a, "interleaved"_a, "vectors"_array, "eps"_a,
           "pages"_array, "index"_array, "sequence"_array, "page_table"_array, "rotation"_array);

  nb::borrow<nb::class_<Program>>(nb::type<Program>())
      .def(
          "pool_keys",
          [](Program& program, InArray projected, HeldKeys keys, std::optional<OutArray> states,
             std::optional<Array<const int32_t, 2>> passes) {
            program.ops.emplace_back([=](Processor& cpu) {
              pool_keys(cpu, rows(projected), keys.pooling(), rows(keys.pages), rows(states),
                        rows(passes), keys.batch());
            });
          },
          "projected"_array, "keys"_a, "states"_array.none(), "passes"_array.none())
      .def(
          "select_keys",
          [](Program& program, OutArray queries, std::optional<InArray> weights,
             OptionalVector query_norm, HeldKeys keys, Array<int32_t, 2> out) {
            program.ops.emplace_back([=](Processor& cpu) {
              select_keys(cpu, rows(queries), rows(weights), span(query_norm), keys.pooling(),
                          rows(keys.pages), keys.batch(), rows(out));
            });
          },
          "queries"_array, "weights"_array.none(), "query_norm"_array.none(), "keys"_a, "out"_array)
      .def(
          "compressed_attention",
          [](Program& program, OutArray queries, OutArray own_rows, std::array<int, 4> sizes,
             float scale, std::array<FloatVector, 2> vectors, float eps, Array<Half, 2> states,
             Array<const int32_t, 2> passes, std::optional<HeldKeys> keys, Indices index,
             Indices sequence, Array<const int32_t, 2> page_table, InArray rotation,
             std::optional<Array<const int32_t, 2>> selected, OutArray out) {
            program.ops.emplace_back([=](Processor& cpu) {
              const auto [count, window, first_angle, turned] = sizes;
              const CompressedHeads heads{count, window, scale, span(vectors[0]), span(vectors[1]),
                                          eps};
              const Batch batch{span(index),      span(sequence),
                                rows(page_table), angles(rotation, first_angle, turned),
                                rows(selected),   selected && keys ? keys->pooling().group : 0};
              std::optional<PooledPages> pages;
              if (keys) pages.emplace(keys->pooling(), rows(keys->pages), batch);
              compressed_attention(cpu, rows(queries), rows(own_rows), heads, rows(states),
                                   rows(passes), pages ? &*pages : nullptr, batch, rows(out));
            });
          },
          "queries"_array, "rows"_array, "sizes"_a, "scale"_a, "vectors"_array, "eps"_a,
          "states"_array, "passes"_array, "keys"_a.none(), "index"_array, "sequence"_array,
          "page_table"_array, "rotation"_array, "selected"_array.none(), "out"_array)
      .def(
          "linear_by_head",
          [](Program& program, InArray x, HeldMatrix held, int heads, OutArray out) {
            require(heads > 0 && x.shape(0) % heads == 0 && out.shape(0) == x.shape(0) &&
                        out.shape(1) % 32 == 0 && out.shape(1) * heads == size_t(held.matrix.rows),
                    "each head needs a multiple of 32 outputs");
            program.ops.emplace_back([=](Processor& cpu) {
              linear_by_head(cpu, rows(x), held.matrix, heads, rows(out));
            });
          },
          "x"_array, "weights"_a, "heads"_a, "out"_array);
}
