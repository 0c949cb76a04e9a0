#include "csrc/bindings.h"

NB_MODULE(windlass_native, module) {
  // Daemon threads may hold objects at exit, which is no leak worth telling users about.
  nanobind::set_leak_warnings(false);
  module.def("version", [] { return WINDLASS_VERSION; });
  bind_platform(module);
  bind_kernels(module);
  bind_paging(module);
  bind_residuals(module);
  bind_sparse(module);
  bind_staging(module);
  bind_convert(module);
}
