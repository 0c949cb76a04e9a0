cmake_minimum_required(VERSION 3.25...4.1)
project(windlass LANGUAGES CXX)

option(WINDLASS_MODULE "Build the Python module" ON)
option(WINDLASS_TESTS "Build the native tests, which need doctest" OFF)
set(WINDLASS_SANITIZE "" CACHE STRING "A value for -fsanitize, such as thread or address,undefined")

if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "Windlass needs Clang on Windows. Install the prebuilt wheel, or see "
                      "docs/building.md.")
endif()
if(NOT CMAKE_SYSTEM_NAME MATCHES "^(Linux|Windows)$"
   OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  message(FATAL_ERROR "Windlass runs on x86-64 Linux and Windows only.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ${WINDLASS_MODULE})
add_compile_options(-Wall -Wextra)
if(MINGW)
  add_link_options(-static)  # Users then need no runtime DLL.
endif()
if(WINDLASS_SANITIZE)
  add_compile_options(-fsanitize=${WINDLASS_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${WINDLASS_SANITIZE})
endif()

add_subdirectory(platform)
add_subdirectory(csrc)

if(WINDLASS_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
                                               ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(windlass_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
                      csrc/module.cpp csrc/bind_platform.cpp csrc/bind_kernels.cpp
                      csrc/bind_residuals.cpp csrc/bind_sparse.cpp
                      csrc/bind_staging.cpp csrc/convert/bind_convert.cpp
                      csrc/paging/bind_paging.cpp)
  target_link_libraries(windlass_native PRIVATE windlass_convert windlass_kernels windlass_platform)
  set_source_files_properties(csrc/module.cpp PROPERTIES COMPILE_DEFINITIONS
                              WINDLASS_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")
  install(TARGETS windlass_native LIBRARY DESTINATION .)
endif()

if(WINDLASS_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()
