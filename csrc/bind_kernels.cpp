#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "csrc/bind_program.h"
#include "csrc/expert_service.h"
#include "csrc/ops/recurrent.h"
#include "csrc/paging/pager.h"

namespace {

using ActivationFields = std::array<float, 4>;
Activation activation(const ActivationFields& fields) {
  return {fields[0], fields[1], fields[2], fields[3]};
}

// An expert's row of an array that has one for each of a layer's experts, if there is such an
// array.
Vector row_of(const std::optional<InArray>& array, int id) {
  if (!array) return {};
  require(id >= 0 && size_t(id) < array->shape(0), "biases and scales need a row for each expert");
  return {rows(*array)[id], array->shape(1)};
}

void bind_weights(nb::module_& module) {
  nb::class_<HeldMatrix>(module, "Matrix")
      .def(
          "__init__",
          [](HeldMatrix* self, const Processor& cpu, std::string_view format,
             Array<const uint8_t, 1> data, int rows, int columns, Indices codebook, int lead) {
            const Matrix matrix = cpu.matrix(format, data.data(), data.size(), lead + rows, columns,
                                             codebook.data(), codebook.size());
            require(lead >= 0 && lead < matrix.band_rows, "a lead must lie within the first band");
            new (self) HeldMatrix{matrix.slice(lead, rows), data, codebook};
          },
          "processor"_a, "format"_a, "data"_array, "rows"_a, "columns"_a, "codebook"_array,
          "lead"_a = 0)
      .def(
          "forbid_rounding", [](HeldMatrix& held) { held.matrix.may_round = false; },
          "Keeps products with it out of bfloat16.");

  using Matrices = std::vector<HeldMatrix>;
  nb::class_<HeldBank>(module, "ExpertBank")
      .def(
          "__init__",
          [](HeldBank* self, int layer_size, const std::vector<int>& ids, Matrices gate,
             const Matrices& up, const Matrices& down, const ActivationFields& how,
             const ExpertVectors& vectors) {
            require(
                up.size() == gate.size() && down.size() == gate.size() && ids.size() == gate.size(),
                "each expert needs three matrices");
            std::vector<Expert> experts;
            for (size_t i = 0; i < up.size(); ++i) {
              const auto own = [&](int which) { return row_of(vectors[which], ids[i]); };
              const GatedPair pair{gate[i].matrix, up[i].matrix, activation(how), own(0), own(1)};
              experts.push_back({pair, down[i].matrix, own(2), own(3).empty() ? 1 : own(3)[0]});
            }
            gate.insert(gate.end(), up.begin(), up.end());
            gate.insert(gate.end(), down.begin(), down.end());
            new (self)
                HeldBank{ExpertBank(layer_size, ids, std::move(experts)), std::move(gate), vectors};
          },
          "layer_size"_a, "ids"_a, "gate"_a, "up"_a, "down"_a, "activation"_a, "vectors"_a);
}

void bind_processor(nb::module_& module) {
  module.def(
      "instruction_sets",
      [] {
        std::vector<std::string> names;
        for (const KernelSet* set : usable_kernel_sets()) names.emplace_back(set->name);
        return names;
      },
      "Those that this CPU can run, best first.");

  nb::class_<Processor>(module, "Processor")
      .def(nb::init<int, const std::vector<int>&, std::string_view, int>(), "threads"_a,
           "processors"_a, "instruction_set"_a, "pools"_a = 1)
      .def(
          "place_pages",
          [](Processor& cpu, const std::vector<Array<uint8_t, 1>>& arrays) {
            std::vector<std::span<uint8_t>> matrices;
            for (const auto& array : arrays) matrices.push_back(span(array));
            const nb::gil_scoped_release released;
            cpu.place_pages(matrices);
          },
          "matrices"_array)
      .def(
          "dequantise_rows",
          [](Processor& cpu, const HeldMatrix& weights, const Indices& chosen, float scale,
             const OutArray& out) {
            dequantise_rows(cpu, weights.matrix, span(chosen), scale, rows(out));
          },
          "matrix"_a, "rows"_a, "scale"_a, "out"_array, WithoutGil());
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def(nb::init<Processor&>(), "processor"_a, nb::keep_alive<1, 2>())
      .def(
          "run",
          [](const Program& program) {
            for (const auto& op : program.ops) op(program.cpu);
          },
          WithoutGil())
      .def(
          "copy",
          [](Program& program, Array<const uint8_t, 1> from, Array<uint8_t, 1> to) {
            require(from.size() == to.size(), "a copy's two sides must have the same size");
            program.ops.emplace_back([=](Processor& cpu) {
              constexpr size_t kPiece = 1 << 18;
              cpu.pool.run(
                  static_cast<int>((to.size() + kPiece - 1) / kPiece), [&](int piece, int) {
                    const size_t at = piece * kPiece;
                    std::memcpy(to.data() + at, from.data() + at, std::min(kPiece, to.size() - at));
                  });
            });
          },
          "source"_array, "out"_array)
      .def("take_rows", record<take_rows, InArray, Indices, OutArray>, "x"_array, "rows"_array,
           "out"_array)
      .def("rms_norm", record<rms_norm, InArray, FloatVector, float, OutArray>, "x"_array,
           "weight"_array, "eps"_a, "out"_array)
      .def(
          "linear",
          [](Program& program, InArray x, std::vector<HeldMatrix> held, OptionalVector bias,
             float scale, bool accumulate, OutArray out) {
            std::vector<Matrix> weights;
            for (const HeldMatrix& each : held) weights.push_back(each.matrix);
            program.ops.emplace_back([=, held = std::move(held)](Processor& cpu) {
              linear(cpu, rows(x), weights, span(bias), scale, accumulate, rows(out));
            });
          },
          "x"_array, "weights"_a, "bias"_array.none(), "scale"_a, "accumulate"_a, "out"_array)
      .def(
          "gated",
          [](Program& program, InArray x, HeldMatrix gate, HeldMatrix up, ActivationFields how,
             OutArray out) {
            program.ops.emplace_back([=](Processor& cpu) {
              gated(cpu, rows(x), {gate.matrix, up.matrix, activation(how)}, rows(out));
            });
          },
          "x"_array, "gate"_a, "up"_a, "activation"_a, "out"_array)
      .def("add_normed", record<add_normed, OutArray, FloatVector, float, float, OutArray>,
           "x"_array, "weight"_array, "eps"_a, "scale"_a, "out"_array)
      .def("soft_cap", record<soft_cap, OutArray, float>, "x"_array, "cap"_a)
      .def(
          "attention",
          [](Program& program, OutArray qkv, int queries, int kv_heads, int size, float scale,
             bool interleaved, OptionalVector query_norm, OptionalVector key_norm, float eps,
             int window, OptionalVector sinks, bool norms_values, bool keys_are_values,
             std::array<int, 2> rotary, std::array<int, 2> cache_bits, Array<Half, 2> kv,
             Indices index, Indices sequence, Array<const int32_t, 2> page_table, InArray rotation,
             std::optional<Array<const int32_t, 2>> selected, int selected_group, OutArray out) {
            angles(rotation, rotary[0], rotary[1]);  // to refuse it now
            program.ops.emplace_back([=](Processor& cpu) {
              const Heads heads{queries,          kv_heads,        size,      scale,  interleaved,
                                span(query_norm), span(key_norm),  eps,       window, span(sinks),
                                norms_values,     keys_are_values, cache_bits};
              const Batch batch{span(index),      span(sequence),
                                rows(page_table), angles(rotation, rotary[0], rotary[1]),
                                rows(selected),   selected_group};
              attention(cpu, rows(qkv), heads, rows(kv), batch, rows(out));
            });
          },
          "qkv"_array, "queries"_a, "kv_heads"_a, "size"_a, "scale"_a, "interleaved"_a,
          "query_norm"_array.none(), "key_norm"_array.none(), "eps"_a, "window"_a,
          "sinks"_array.none(), "norms_values"_a, "keys_are_values"_a, "rotary"_a, "cache_bits"_a,
          "kv"_array, "index"_array, "sequence"_array, "page_table"_array, "rotation"_array,
          "selected"_array.none(), "selected_group"_a, "out"_array)
      .def(
          "latent_attention",
          [](Program& program, OutArray queries, OutArray latents, std::array<int, 5> sizes,
             float scale, bool interleaved, FloatVector norm, float eps, HeldMatrix keys,
             HeldMatrix values, std::array<int, 2> cache_bits, Array<Half, 2> kv, Indices index,
             Indices sequence, Array<const int32_t, 2> page_table, InArray rotation,
             std::optional<Array<const int32_t, 2>> selected, int selected_group, OutArray out) {
            program.ops.emplace_back([=](Processor& cpu) {
              const auto [count, plain, rotated, value, latent] = sizes;
              const LatentHeads heads{count,  plain,       rotated,       value,
                                      latent, scale,       interleaved,   span(norm),
                                      eps,    keys.matrix, values.matrix, cache_bits};
              const Batch batch{span(index),    span(sequence), rows(page_table),
                                rows(rotation), rows(selected), selected_group};
              latent_attention(cpu, rows(queries), rows(latents), heads, rows(kv), batch,
                               rows(out));
            });
          },
          "queries"_array, "latents"_array, "sizes"_a, "scale"_a, "interleaved"_a, "norm"_array,
          "eps"_a, "keys"_a, "values"_a, "cache_bits"_a, "kv"_array, "index"_array,
          "sequence"_array, "page_table"_array, "rotation"_array, "selected"_array.none(),
          "selected_group"_a, "out"_array)
      .def(
          "delta_rule",
          [](Program& program, InArray projected, std::array<int, 3> sizes, bool tiled,
             std::array<FloatVector, 4> vectors, float eps, bool sigmoid_gates, float least_decay,
             std::optional<InArray> gates, std::optional<InArray> times, OutArray states,
             Array<const int32_t, 2> passes, OutArray mixed, OutArray out) {
            program.ops.emplace_back([=](Processor& cpu) {
              const auto& [taps, rates, bias, norm] = vectors;
              const DeltaHeads heads{sizes[0],   sizes[1],      sizes[2],   tiled,
                                     span(taps), span(rates),   span(bias), span(norm),
                                     eps,        sigmoid_gates, least_decay};
              const DeltaInputs inputs =
                  delta_inputs(rows(projected), rows(gates), rows(times), heads);
              delta_rule(cpu, inputs, heads, rows(states), rows(passes), rows(mixed), rows(out));
            });
          },
          "projected"_array, "sizes"_a, "tiled"_a, "vectors"_array, "eps"_a, "sigmoid_gates"_a,
          "least_decay"_a, "gates"_array.none(), "times"_array.none(), "states"_array,
          "passes"_array, "mixed"_array, "out"_array)
      .def(
          "norm_parts",
          [](Program& program, OutArray x, std::vector<FloatVector> held, float eps) {
            std::vector<Vector> weights;
            for (const auto& each : held) weights.push_back(span(each));
            program.ops.emplace_back([=, held = std::move(held)](Processor& cpu) {
              norm_parts(cpu, rows(x), weights, eps);
            });
          },
          "x"_array, "weights"_array, "eps"_a)
      .def("sigmoid_gate", record<sigmoid_gate, InArray, OutArray>, "gates"_array, "x"_array)
      .def(
          "route",
          [](Program& program, InArray logits, bool normalise, bool sigmoid, OptionalVector bias,
             int groups, int kept_groups, int group_leaders, bool root_softplus,
             Array<int32_t, 2> experts, OutArray weights) {
            program.ops.emplace_back([=](Processor& cpu) {
              const Gating gating{normalise,   sigmoid,       span(bias),   groups,
                                  kept_groups, group_leaders, root_softplus};
              route(cpu, rows(logits), gating, rows(experts), rows(weights));
            });
          },
          "logits"_array, "normalise"_a, "sigmoid"_a, "bias"_array.none(), "groups"_a,
          "kept_groups"_a, "group_leaders"_a, "root_softplus"_a, "experts"_array, "weights"_array)
      .def(
          "mix_experts",
          [](Program& program, InArray x, const HeldBank& held, Array<const int32_t, 2> experts,
             InArray weights, int first_choice, int choices, float scale, OutArray out) {
            require(first_choice >= 0 && choices >= 0 && weights.shape(1) == experts.shape(1) &&
                        size_t(first_choice) + choices <= experts.shape(1),
                    "a mixture's choices must lie within its routing");
            program.ops.emplace_back([=, bank = &held.bank](Processor& cpu) {
              mix_any_experts(cpu, rows(x), *bank, rows(experts).columns(first_choice, choices),
                              rows(weights).columns(first_choice, choices), scale, rows(out));
            });
          },
          "x"_array, "bank"_a, "experts"_array, "weights"_array, "first_choice"_a, "choices"_a,
          "scale"_a, "out"_array, nb::keep_alive<1, 3>())
      .def("add", record<add, InArray, OutArray>, "x"_array, "out"_array)
      .def(
          "clear",
          [](Program& program, OutArray out) {
            program.ops.emplace_back(
                [=](Processor&) { std::fill_n(out.data(), out.size(), 0.0f); });
          },
          "out"_array)
      .def(
          "all_reduce",
          [](Program& program, Mailbox& mailbox, int rank,
             std::optional<Array<const int32_t, 2>> routing, OutArray x) {
            program.ops.emplace_back([=, &mailbox](Processor& cpu) {
              const std::span experts(routing ? routing->data() : nullptr,
                                      routing ? routing->size() : 0);
              all_reduce(cpu, mailbox, rank, experts, {x.data(), x.size()});
            });
          },
          "mailbox"_a, "rank"_a, "routing"_array.none(), "x"_array, nb::keep_alive<1, 2>());
}

void bind_expert_service(nb::module_& module) {
  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<const platform::SharedMemory&, int, size_t>(), "memory"_a, "senders"_a,
           "slot_bytes"_a, nb::keep_alive<1, 2>())
      .def_static("bytes_for", &Mailbox::bytes_for, "senders"_a, "slot_bytes"_a)
      .def_prop_ro("senders", &Mailbox::senders)
      .def_prop_ro("memory", &Mailbox::memory)
      .def("counter_at", &Mailbox::counter_at, "sender"_a)
      .def("slot_at", &Mailbox::slot_at, "sender"_a, "round"_a);

  nb::class_<ExpertService>(module, "ExpertService")
      .def(nb::init<Processor&, int, int, int, int>(), "processor"_a, "hidden"_a, "inner"_a,
           "top_k"_a, "step_tokens"_a, nb::keep_alive<1, 2>())
      .def_ro("mailbox", &ExpertService::mailbox)
      .def_ro("experts_at", &ExpertService::experts_at)
      .def_ro("weights_at", &ExpertService::weights_at)
      .def_ro("rows_at", &ExpertService::rows_at)
      .def_ro("busy_seconds", &ExpertService::busy_seconds)
      .def_ro("inner_at", &ExpertService::inner_at)
      .def(
          "add_layer",
          [](ExpertService& service, const HeldBank& held) { return service.add_layer(held.bank); },
          "bank"_a, nb::keep_alive<1, 2>())
      .def(
          "serve",
          [](ExpertService& service, int rounds, double patience,
             const ExpertService::Notice& on_request) {
            return service.serve(rounds, nanoseconds(patience), on_request);
          },
          "rounds"_a, "patience"_a, "on_request"_a.none() = nb::none(), WithoutGil());
}

}  // namespace

void bind_kernels(nb::module_& module) {
  bind_processor(module);
  bind_weights(module);
  bind_expert_service(module);
  bind_program(module);
}
