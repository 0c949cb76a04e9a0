# The header alone is copied, so that a cross-build sees none of the host's other headers.
find_file(DOCTEST_HEADER doctest/doctest.h PATHS /usr/include NO_CMAKE_FIND_ROOT_PATH REQUIRED)
configure_file(${DOCTEST_HEADER} include/doctest/doctest.h COPYONLY)

add_library(windlass_test_main STATIC main.cpp)
target_include_directories(windlass_test_main SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/include)
# doctest includes a retired header, and its runner gains nothing from being optimised.
target_compile_options(windlass_test_main PUBLIC -Wno-cpp PRIVATE -O0)

set(WINDLASS_EMPTY_SETS "" CACHE STRING "Instruction sets that this CPU lacks, to leave empty")
foreach(name IN LISTS WINDLASS_EMPTY_SETS)
  set_target_properties(isa_${name} PROPERTIES SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/empty_set.cpp)
endforeach()

file(GLOB_RECURSE tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
if(WIN32)
  list(FILTER tests EXCLUDE REGEX "/linux/")
else()
  list(FILTER tests EXCLUDE REGEX "/windows/")
endif()
foreach(source IN LISTS tests)
  string(REGEX REPLACE "\\.cpp$" "" name ${source})
  string(REPLACE "/" "_" name ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE windlass_test_main windlass_kernels windlass_platform)
  list(APPEND programs ${name})
  add_test(NAME ${name} COMMAND ${name})
  # Wine only warns of a misused heap.
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 FAIL_REGULAR_EXPRESSION ":heap:")
endforeach()

# Most of an unoptimised build would go on reading the same standard headers.
if(WINDLASS_SANITIZE AND NOT WINDLASS_MODULE)
  target_precompile_headers(windlass_platform PRIVATE
    <algorithm> <atomic> <chrono> <cmath> <filesystem> <functional> <random> <span> <thread> <vector>)
  foreach(target windlass_kernels ${programs})
    target_precompile_headers(${target} REUSE_FROM windlass_platform)
  endforeach()
endif()
