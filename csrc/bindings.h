#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <chrono>

using WithoutGil = nanobind::call_guard<nanobind::gil_scoped_release>;

inline std::chrono::nanoseconds nanoseconds(double seconds) {
  constexpr double kForever = 1e9;
  return std::chrono::nanoseconds(seconds > 0 ? int64_t(std::min(seconds, kForever) * 1e9) : 0);
}

void bind_platform(nanobind::module_& module);
void bind_kernels(nanobind::module_& module);
void bind_paging(nanobind::module_& module);
void bind_residuals(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);
void bind_staging(nanobind::module_& module);
void bind_convert(nanobind::module_& module);
