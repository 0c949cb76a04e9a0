// Copies of weights on their way to a GPU.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "csrc/bindings.h"
#include "csrc/ops/ops.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace windlass;

namespace {

template <class T>
using ByteArray = nb::ndarray<nb::numpy, T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void concatenate(Processor& cpu, const std::vector<ByteArray<const uint8_t>>& parts,
                 const ByteArray<uint8_t>& out) {
  constexpr size_t kTaskBytes = 128 << 10;
  struct Task {
    const uint8_t* from;
    size_t at, size;
  };
  std::vector<Task> tasks;
  size_t at = 0;
  for (const auto& part : parts) {
    for (size_t done = 0; done < part.size(); done += kTaskBytes) {
      tasks.push_back({part.data() + done, at + done, std::min(kTaskBytes, part.size() - done)});
    }
    at += part.size();
  }
  require(at <= out.size(), "the parts must fit in their destination");
  const nb::gil_scoped_release released;
  cpu.pool.run(static_cast<int>(tasks.size()), [&](int number, int) {
    const Task& task = tasks[number];
    std::memcpy(out.data() + task.at, task.from, task.size);
  });
}

}  // namespace

void bind_staging(nb::module_& module) {
  module.def("concatenate", &concatenate, "processor"_a, "parts"_a, nb::arg("out").noconvert(),
             "Copy the parts end to end to the start of `out`, on all of the pool's threads.");
}
