// Stands for an instruction set that the CPU under test lacks, which is not worth compiling.
#include "csrc/kernel_set.h"

namespace windlass::WINDLASS_ISA {
extern const KernelSet kKernels{}, kKernelsWithAmx{};
}
