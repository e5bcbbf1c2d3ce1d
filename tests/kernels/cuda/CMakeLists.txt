# The kernels and the back end, on a double of the runtime.
add_library(runtime_double OBJECT runtime_double.cc emulated_device.cc backend_test.cc)
target_link_libraries(runtime_double PUBLIC gradwatch_cuda_host test_main)
target_compile_options(runtime_double PRIVATE -O0)

function(emulated_test name threads spec)
  gradwatch_test(${name} SOURCES emulated_kernels.cc SPEC ${spec}
    LINK kernel_table gradwatch_cuda_host runtime_double)
  target_compile_definitions(${name} PRIVATE GRADWATCH_CUDA_THREADS=${threads})
  # CUDA code may read memory through any type.
  target_compile_options(${name} PRIVATE -Wno-unknown-pragmas -fno-strict-aliasing)
endfunction()

# With the GPU's 256 threads in a block. The others have fewer, since each is a thread of the host.
emulated_test(cuda_emulated 256 "~[huge]~[slow]")
emulated_test(cuda_emulated_large 8 "[huge],[slow],[nccl]")
if(NCCL_INCLUDE_DIR)
  target_sources(cuda_emulated_large PRIVATE ../../shim/nccl_test.cc)
  target_link_libraries(cuda_emulated_large PRIVATE gradwatch_api gradwatch_daemon)
  # The shim finds the double of NCCL as it would the real one: among the process's symbols.
  set_source_files_properties(../../shim/nccl_test.cc PROPERTIES
    COMPILE_OPTIONS "-O0;-fvisibility=default")
  set_target_properties(cuda_emulated_large PROPERTIES ENABLE_EXPORTS ON)
endif()

if(NOT GRADWATCH_SANITIZE)
  foreach(sanitizer address thread)
    emulated_test(cuda_emulated_${sanitizer} 32 "~[huge]~[slow]")
    target_compile_options(cuda_emulated_${sanitizer} PRIVATE -fsanitize=${sanitizer} -O1 -g1)
    target_link_options(cuda_emulated_${sanitizer} PRIVATE -fsanitize=${sanitizer})
  endforeach()
endif()
