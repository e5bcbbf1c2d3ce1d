find_package(Catch2 CONFIG REQUIRED)
add_library(test_main STATIC main.cc)
target_link_libraries(test_main PUBLIC Catch2::Catch2)
# Tests spend their time being compiled, not run.
target_compile_options(test_main PRIVATE -O0)

function(gradwatch_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "SPEC" "SOURCES;LINK")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE test_main ${test_LINK})
  add_test(NAME ${name} COMMAND ${name} ${test_SPEC})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()

add_library(kernel_table OBJECT kernels/host_memory.cc kernels/oracle.cc kernels/table_test.cc
  kernels/samples_table_test.cc kernels/update_table_test.cc)
target_link_libraries(kernel_table PUBLIC gradwatch_kernels test_main)
gradwatch_test(cpu_kernels SOURCES kernels/cpu_devices.cc kernels/summary_test.cc LINK kernel_table)

file(GLOB unit_tests CONFIGURE_DEPENDS daemon/*_test.cc proto/*_test.cc)
gradwatch_test(shim_and_daemon SOURCES ${unit_tests} fuzz/ingest.cc fuzz/mutate.cc
  shim/api_parity_test.cc shim/api_test.cc shim/audit_test.cc shim/outbox_test.cc
  LINK gradwatch_api gradwatch_cuda gradwatch_daemon)
target_compile_options(shim_and_daemon PRIVATE -O0)
set_source_files_properties(daemon/ingest_test.cc PROPERTIES
  COMPILE_DEFINITIONS GRADWATCH_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

if(GRADWATCH_SANITIZE MATCHES fuzzer-no-link)
  add_executable(ingest_fuzzer fuzz/ingest.cc fuzz/libfuzzer.cc fuzz/mutate.cc)
  target_link_libraries(ingest_fuzzer PRIVATE gradwatch_daemon)
  target_link_options(ingest_fuzzer PRIVATE -fsanitize=fuzzer)
endif()

if(TARGET gradwatch_cuda_host)
  gradwatch_test(gpu_kernels SOURCES gpu/real_device.cc LINK kernel_table gradwatch_cuda)
  add_subdirectory(kernels/cuda)
else()
  add_test(NAME cuda COMMAND sh -c "echo 'SKIPPED: built without nvcc'; exit 77")
  set_tests_properties(cuda PROPERTIES SKIP_RETURN_CODE 77)
endif()
