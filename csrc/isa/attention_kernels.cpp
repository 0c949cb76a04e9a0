// Compiled once for each instruction set.
#include "csrc/isa/attend.h"

#if defined(__AVX512F__) || !defined(__AVX2__)
#include "csrc/isa/attend_halves.h"
#else
constexpr std::nullptr_t attend_halves{};
#endif

namespace windlass::WINDLASS_ISA {

extern const AttentionKernels kAttentionKernels{store_kv, load_latent, copy_kv,
                                                hadamard, attend,      attend_halves};

}  // namespace windlass::WINDLASS_ISA
