#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "csrc/bindings.h"
#include "platform/platform.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace platform;

namespace {

template <typename Byte>
using Bytes = nb::ndarray<nb::numpy, Byte, nb::ndim<1>, nb::c_contig>;

Pages pages(bool large) { return large ? Pages::kLarge : Pages::kNormal; }

// An empty range has no address, and an array without one would allocate.
template <typename Byte>
Bytes<Byte> as_array(const std::byte* data, size_t size, nb::handle owner) {
  static std::byte nothing;
  return Bytes<Byte>(const_cast<std::byte*>(data ? data : &nothing), {size}, owner);
}

std::atomic<uint64_t>& word_at(const SharedMemory& memory, size_t offset) {
  if (offset % sizeof(uint64_t) != 0 || offset / sizeof(uint64_t) >= memory.size() / 8) {
    throw std::out_of_range("the offset is not that of an aligned 64-bit word in this memory");
  }
  return *reinterpret_cast<std::atomic<uint64_t>*>(memory.data() + offset);
}

void bind_error(nb::module_& module) {
  PyObject* type = PyErr_NewException("windlass_native.PlatformError", PyExc_OSError, nullptr);
  module.attr("PlatformError") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          // A Linux path need not be UTF-8.
          const char* text = error.what();
          const auto message = nb::steal(PyUnicode_DecodeUTF8(text, std::strlen(text), "replace"));
          PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
        }
      },
      type);
}

void bind_memory(nb::module_& module) {
  module.def(
      "allocate",
      [](size_t size, bool large_pages) {
        auto* memory = new Memory(size, pages(large_pages));
        nb::capsule owner(memory, [](void* held) noexcept { delete static_cast<Memory*>(held); });
        return as_array<uint8_t>(memory->data(), size, owner);
      },
      "size"_a, "large_pages"_a = false);

  module.def("without_length_limit", without_length_limit, "path"_a);
  module.def("make_private_folder", make_private_folder, "path"_a);
  nb::class_<FileMapping>(module, "FileMapping")
      .def(nb::init<const std::filesystem::path&>(), "path"_a)
      .def_prop_ro("size", &FileMapping::size)
      .def(
          "view",
          [](const FileMapping& file, size_t offset, size_t size) {
            return as_array<const uint8_t>(file.view(offset, size).data(), size, nb::find(file));
          },
          "offset"_a, "size"_a)
      .def("prefetch", &FileMapping::prefetch, "offset"_a, "size"_a, WithoutGil())
      .def("release", &FileMapping::release, "offset"_a, "size"_a, WithoutGil());

  using State = std::tuple<uint32_t, intptr_t, size_t, uint64_t>;
  nb::class_<SharedMemory>(module, "SharedMemory",
                           "Pickles as its handle: keep it until the receiver has unpickled it.")
      .def(
          "__init__",
          [](SharedMemory* self, size_t size, bool large_pages) {
            new (self) SharedMemory(size, pages(large_pages));
          },
          "size"_a, "large_pages"_a = false)
      .def_prop_ro("size", &SharedMemory::size)
      .def("view",
           [](const SharedMemory& memory) {
             return as_array<uint8_t>(memory.data(), memory.size(), nb::find(memory));
           })
      .def(
          "wait_while_equal",
          [](const SharedMemory& memory, size_t offset, uint64_t value, double timeout,
             double spin) {
            return memory.wait_while_equal(word_at(memory, offset), value, nanoseconds(spin),
                                           nanoseconds(timeout));
          },
          "offset"_a, "value"_a, "timeout"_a, "spin"_a = 0.0, WithoutGil())
      .def(
          "store_and_wake",
          [](const SharedMemory& memory, size_t offset, uint64_t value) {
            word_at(memory, offset).store(value, std::memory_order_release);
            memory.wake_all();
          },
          "offset"_a, "value"_a)
      .def("__getstate__",
           [](const SharedMemory& memory) {
             const auto [process, handle, bytes, identity] = memory.ticket();
             return State(process, handle, bytes, identity);
           })
      .def("__setstate__", [](SharedMemory& self, const State& state) {
        const auto [process, handle, bytes, identity] = state;
        new (&self) SharedMemory(SharedMemory::Ticket{process, handle, bytes, identity});
      });
}

void bind_machine(nb::module_& module) {
  nb::class_<CpuFeatures>(module, "CpuFeatures")
      .def_ro("avx2", &CpuFeatures::avx2)
      .def_ro("avx_vnni", &CpuFeatures::avx_vnni)
      .def_ro("avx512_vnni", &CpuFeatures::avx512_vnni)
      .def_ro("avx512_bf16", &CpuFeatures::avx512_bf16)
      .def_ro("amx", &CpuFeatures::amx);
  module.def("cpu_features", cpu_features);

  nb::class_<LogicalProcessor>(module, "LogicalProcessor")
      .def_ro("id", &LogicalProcessor::id)
      .def_ro("core", &LogicalProcessor::core)
      .def_ro("numa_node", &LogicalProcessor::numa_node)
      .def_ro("efficiency_class", &LogicalProcessor::efficiency_class);
  module.def("topology", topology);

  nb::class_<Limits>(module, "Limits")
      .def_ro("cpu_quota", &Limits::cpu_quota)
      .def_ro("memory_limit", &Limits::memory_limit)
      .def_ro("memory_used", &Limits::memory_used)
      .def_ro("commit_limit", &Limits::commit_limit)
      .def_ro("commit_available", &Limits::commit_available);
  module.def("limits", limits);
}

void bind_children(nb::module_& module) {
  module.def("child_creation_flags", child_creation_flags);
  nb::class_<ChildGuard>(module, "ChildGuard")
      .def(nb::init<uint32_t>(), "process"_a)
      .def("end", &ChildGuard::end);
  module.def("end_with_parent", end_with_parent, "pipe"_a);
}

}  // namespace

void bind_platform(nb::module_& module) {
  bind_error(module);
  bind_memory(module);
  bind_machine(module);
  bind_children(module);
}
