add_library(windlass_kernels STATIC
  expert_service.cpp
  mailbox.cpp
  pool.cpp
  paging/mixing.cpp
  paging/pager.cpp
  paging/shelf.cpp
  ops/all_reduce.cpp
  ops/attend_spans.cpp
  ops/attention.cpp
  ops/compressed_attention.cpp
  ops/experts.cpp
  ops/latent_attention.cpp
  ops/linear.cpp
  ops/pooling.cpp
  ops/processor.cpp
  ops/products.cpp
  ops/recurrent.cpp
  ops/residuals.cpp
  ops/routing.cpp
  ops/rows.cpp
  ops/selected_rows.cpp
  ops/selection.cpp)
target_link_libraries(windlass_kernels PUBLIC windlass_platform)

function(add_instruction_set name)
  add_library(isa_${name} OBJECT
    isa/activation_kernels.cpp
    isa/attention_kernels.cpp
    isa/kernel_set.cpp
    isa/recurrent_kernels.cpp
    isa/trellis_kernels.cpp)
  target_include_directories(isa_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(isa_${name} PRIVATE WINDLASS_ISA=${name})
  target_compile_options(isa_${name} PRIVATE -fno-math-errno -Wno-psabi ${ARGN})
  # GCC 12 warns of its own AVX-512 header.
  target_compile_options(isa_${name} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_sources(windlass_kernels PRIVATE $<TARGET_OBJECTS:isa_${name}>)
endfunction()

# x86-64-v3 would also allow BMI and others, which cpu_features() does not look for.
set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
add_instruction_set(plain)
add_instruction_set(avx2 ${avx2})
add_instruction_set(avx_vnni ${avx2} -mavxvnni)
set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
add_instruction_set(avx512 ${avx512})
add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vbmi -mavx512bitalg)

add_subdirectory(convert EXCLUDE_FROM_ALL)
