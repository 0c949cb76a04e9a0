// Tables of kernels that are compiled apart from the KernelSet.
#pragma once

#include "csrc/ops/processor.h"

namespace windlass {

template <class Table>
const Table& table_for(const KernelSet& set, const Table& for_plain, const Table& for_avx2,
                       const Table& for_avx_vnni, const Table& for_avx512) {
  if (&set == &avx512::kKernels || &set == &avx512::kKernelsWithAmx) return for_avx512;
  if (&set == &avx_vnni::kKernels) return for_avx_vnni;
  return &set == &avx2::kKernels ? for_avx2 : for_plain;
}

// The table of that name in the namespace of the processor's instruction set.
#define KERNELS_OF(cpu, name) \
  table_for((cpu).kernels, plain::name, avx2::name, avx_vnni::name, avx512::name)

}  // namespace windlass
