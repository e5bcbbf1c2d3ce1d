# Machine code for each of these that nvcc has, and PTX for later devices. "native" would need a GPU.
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
set(GRADWATCH_CUDA_ARCHITECTURES "75;80;89;90;100;120" CACHE STRING "The sm_ numbers to compile for")
foreach(architecture IN LISTS GRADWATCH_CUDA_ARCHITECTURES)
  if(known MATCHES "sm_${architecture}\n")
    list(APPEND architectures ${architecture}-real)
    list(APPEND names sm_${architecture})
    set(newest ${architecture})
  endif()
endforeach()
if(NOT newest)  # The GPU is newer than nvcc.
  set(architectures 80-real)
  set(names sm_80)
  set(newest 80)
endif()
set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual)
list(JOIN names ", " names)

find_package(CUDAToolkit 12.0 REQUIRED)
add_library(gradwatch_cuda_kernels STATIC histogram.cu step.cu summarize.cu update.cu)
# CMake 3.25 cannot select C++20 for CUDA by itself.
target_compile_options(gradwatch_cuda_kernels PRIVATE -std=c++20)
# The static runtime loads the driver on first use, so the library works where there is none.
target_link_libraries(gradwatch_cuda_kernels PUBLIC CUDA::cudart_static)

# Apart from the kernels, so that tests can link it against doubles.
add_library(gradwatch_cuda_host OBJECT array.cc backend.cc driver.cc inbox.cc runtime.cc
  self_check.cc staging.cc summarize.cc launcher.cc writers.cc)
target_compile_definitions(gradwatch_cuda_host PRIVATE GRADWATCH_CUDA_TARGETS="${names} and PTX")
target_include_directories(gradwatch_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(gradwatch_cuda_host PUBLIC gradwatch_kernels ${CMAKE_DL_LIBS})

add_library(gradwatch_cuda STATIC)
target_link_libraries(gradwatch_cuda PUBLIC gradwatch_cuda_host gradwatch_cuda_kernels)
