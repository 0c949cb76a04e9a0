// Copies of weights on their way to a GPU.
#include <nanobind/stl/vector.h>

#include <cstring>

#include "csrc/bind_program.h"

namespace {

void concatenate(Processor& cpu, const std::vector<Array<const uint8_t, 1>>& parts,
                 const Array<uint8_t, 1>& out) {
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
  module.def("concatenate", &concatenate, "processor"_a, "parts"_a, "out"_array,
             "Copy the parts end to end to the start of `out`, on all of the pool's threads.");
}
