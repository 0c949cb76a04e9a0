#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "csrc/bind_program.h"
#include "csrc/paging/pager.h"

namespace {

using File = platform::UnbufferedFile;
using Places = std::vector<int>;

// Valid while the pager keeps the expert there.
Array<uint8_t, 1> view(std::span<const std::byte> bytes, nb::handle owner) {
  return {const_cast<std::byte*>(bytes.data()), {bytes.size()}, owner};
}

Places& checked(const PagedLayer& layer, Places& places) {
  for (const int place : places) {
    require(place >= 0 && place < layer.bank.size(), "the bank has no such place");
  }
  return places;
}

template <auto kMethod>
void with_places(PagedLayer& layer, Places places) {
  (layer.pager.*kMethod)(layer, checked(layer, places));
}

// Every token's first choice, then every token's second: the likeliest come first.
Places by_rank(const ExpertBank& bank, Rows<const int32_t> ids) {
  Places places;
  for (int choice = 0; choice < ids.width; ++choice) {
    for (int token = 0; token < ids.count; ++token) {
      const int place = bank.place_of(ids[token][choice]);
      if (place >= 0 && !std::ranges::count(places, place)) places.push_back(place);
    }
  }
  return places;
}

void bind_file(nb::module_& module) {
  nb::class_<File>(module, "UnbufferedFile")
      .def(nb::init<const std::filesystem::path&>(), "path"_a)
      .def_static("room_for", &File::room_for, "size"_a)
      .def(
          "read",
          [](const File& file, uint64_t offset, size_t size, Array<uint8_t, 1> room) {
            require(size < room.size() && File::room_for(size) <= room.size() &&
                        reinterpret_cast<uintptr_t>(room.data()) % File::kBlock == 0,
                    "a read needs aligned room");
            file.read(offset, size, reinterpret_cast<std::byte*>(room.data()));
            return offset % File::kBlock;
          },
          "offset"_a, "size"_a, "room"_array, WithoutGil(), "Returns where in `room` it starts.");
  module.def("favour_current_thread", platform::favour_current_thread);
}

void bind_layer(nb::module_& module) {
  using Ids = Array<const int32_t, 2>;
  nb::class_<PagedLayer>(module, "PagedLayer")
      .def(
          "note_routing",
          [](PagedLayer& layer, Program& program, Ids ids) {
            program.ops.emplace_back(
                [=, &layer](Processor&) { layer.pager.note_routing(layer, rows(ids)); });
          },
          "program"_a, "ids"_array, nb::keep_alive<2, 1>())
      .def(
          "note_near_misses",
          [](PagedLayer& layer, Program& program, Ids ranked, int chosen) {
            require(chosen >= 0 && chosen <= rows(ranked).width, "more are chosen than ranked");
            program.ops.emplace_back([=, &layer](Processor&) {
              const Rows<const int32_t> ids = rows(ranked);
              layer.pager.note_near_misses(layer, ids.columns(chosen, ids.width - chosen));
            });
          },
          "program"_a, "ranked"_array, "chosen"_a, nb::keep_alive<2, 1>())
      .def(
          "note_forecast",
          [](PagedLayer& layer, Program& program, Ids ids, bool ranked) {
            program.ops.emplace_back([=, &layer](Processor&) {
              layer.pager.guess(layer, (ranked ? by_rank : routed_places)(layer.bank, rows(ids)));
            });
          },
          "program"_a, "ids"_array, "ranked"_a, nb::keep_alive<2, 1>())
      .def(
          "set_worth",
          [](PagedLayer& layer, Array<const float, 1> by_id) {
            layer.pager.set_worth(layer, span(by_id));
          },
          "by_id"_a)
      .def("want", with_places<&Pager::want>, "places"_a)
      .def("guess", with_places<&Pager::guess>, "places"_a)
      .def(
          "take",
          [](PagedLayer& layer, Places places) {
            return layer.pager.take(layer, checked(layer, places), false);
          },
          "places"_a, WithoutGil())
      .def("release", with_places<&Pager::release>, "places"_a)
      .def(
          "matrices",
          [](const PagedLayer& layer, int place) {
            require(place >= 0 && place < layer.bank.size(), "the bank has no such place");
            const Expert& expert = layer.bank[place];
            std::vector<Array<uint8_t, 1>> views;
            for (const Matrix& each : {expert.gate, expert.up, expert.down}) {
              const std::span bytes(each.data, layer.sizes[views.size()]);
              views.push_back(view(std::as_bytes(bytes), nb::find(layer)));
            }
            return views;
          },
          "place"_a);
}

void bind_pager(nb::module_& module) {
  nb::class_<Pager> pager(module, "Pager", "csrc/paging/pager.h describes it, and its layers.");
  nb::class_<Pager::Piece>(pager, "Piece")
      .def_prop_ro("layer", [](const Pager::Piece& piece) { return piece.layer->number; })
      .def_ro("place", &Pager::Piece::place)
      .def_ro("matrix", &Pager::Piece::matrix)
      .def_ro("part", &Pager::Piece::part)
      .def_ro("parts", &Pager::Piece::parts)
      .def("out", [](const Pager::Piece& piece) { return view(piece.out, nb::find(piece)); });

  using Sources = std::vector<std::optional<std::pair<std::shared_ptr<File>, uint64_t>>>;
  pager
      .def(
          "__init__",
          [](Pager* self, float fast_fade, float slow_fade, float fast_share, float near_miss) {
            new (self) Pager({fast_fade, slow_fade, fast_share, near_miss});
          },
          "fast_fade"_a, "slow_fade"_a, "fast_share"_a, "near_miss"_a)
      .def(
          "add_layer",
          [](Pager& self, HeldBank& held, int first, const Sources& given,
             Array<uint8_t, 1> memory) -> PagedLayer& {
            std::vector<Source> sources;
            for (const auto& each : given) {
              sources.push_back(each ? Source{each->first, each->second} : Source{});
            }
            require(held.bank.size() > 0, "a paged bank needs experts");
            const auto size = [&](int which) {
              return held.matrices[which * held.bank.size()].data.size();
            };
            return self.add_layer(held.bank, first, {size(0), size(1), size(2)}, std::move(sources),
                                  std::as_writable_bytes(span(memory)));
          },
          "bank"_a, "first"_a, "sources"_a, "memory"_array, nb::rv_policy::reference_internal,
          nb::keep_alive<2, 1>(), nb::keep_alive<1, 5>())
      .def("limit", &Pager::limit, "size"_a, WithoutGil())
      .def_prop_ro("bytes_in_use", &Pager::bytes_in_use)
      .def_prop_ro("bytes_read", &Pager::bytes_read)
      .def("read", &Pager::read, WithoutGil())
      .def("finish", &Pager::finish, "piece"_a, "error"_a)
      .def("close", &Pager::close);
}

}  // namespace

void bind_paging(nb::module_& module) {
  bind_file(module);
  bind_layer(module);
  bind_pager(module);
}
