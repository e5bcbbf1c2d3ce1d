# The CPU kernels and their tests alone, for scripts/test-aarch64. The whole project would need
# gRPC and the rest built for Arm.
cmake_minimum_required(VERSION 3.22)
project(gradwatch_aarch64 LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(root "${CMAKE_CURRENT_SOURCE_DIR}/../../..")
include_directories("${root}")
add_compile_options(-O2 -DNDEBUG)

include("${root}/kernels/cpu/scan.cmake")
add_executable(cpu_kernels ../../main.cc ../cpu_devices.cc ../host_memory.cc ../oracle.cc
  ../samples_table_test.cc ../summary_test.cc ../table_test.cc ../update_table_test.cc)
set_source_files_properties(../../main.cc PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(cpu_kernels PRIVATE gradwatch_scan)
