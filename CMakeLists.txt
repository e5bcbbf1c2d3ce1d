cmake_minimum_required(VERSION 3.22)
project(gradwatch VERSION 0.1.0 LANGUAGES C CXX)

option(GRADWATCH_CUDA "Build the CUDA back end, if there is an nvcc" ON)
option(GRADWATCH_PYTHON "Build the Python module" OFF)
option(GRADWATCH_TESTS "Build the tests and benchmarks" OFF)
set(GRADWATCH_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The shim shares a process with other copies of protobuf and Abseil.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # For libraries outside the system's folders, as conda's.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # With paths relative to the source, one cache serves every checkout.
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(GRADWATCH_SANITIZE)
  add_compile_options(-fsanitize=${GRADWATCH_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${GRADWATCH_SANITIZE})
endif()
add_compile_definitions(GRADWATCH_VERSION="${PROJECT_VERSION}")
include_directories("${PROJECT_SOURCE_DIR}")

if(GRADWATCH_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES 80)  # For CMake's own checks; kernels/cuda has the real list.
    set(CMAKE_CUDA_RUNTIME_LIBRARY None)
    enable_language(CUDA)
    # nvcc would get the C++ standard as well, which CMake 3.25 cannot give it.
    set(CMAKE_CUDA_STANDARD_DEFAULT "")
  endif()
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(absl CONFIG REQUIRED)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(shim)
add_subdirectory(daemon)
if(GRADWATCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
