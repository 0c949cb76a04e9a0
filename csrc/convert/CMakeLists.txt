add_library(windlass_convert STATIC layouts.cpp recode.cpp)
target_link_libraries(windlass_convert PUBLIC windlass_kernels)

function(add_encoders name)
  add_library(encoders_${name} OBJECT encoders.cpp)
  target_include_directories(encoders_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(encoders_${name} PRIVATE WINDLASS_ISA=${name})
  target_compile_options(encoders_${name} PRIVATE -ffp-contract=off -Wno-psabi ${ARGN})
  target_sources(windlass_convert PRIVATE $<TARGET_OBJECTS:encoders_${name}>)
endfunction()

add_encoders(plain)
add_encoders(avx2 ${avx2})
