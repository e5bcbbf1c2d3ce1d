cmake_minimum_required(VERSION 3.22)
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "")
project(nccl_trainer LANGUAGES CXX CUDA)

find_package(gradwatch REQUIRED)
find_package(MPI REQUIRED COMPONENTS CXX)
find_library(NCCL_LIBRARY nccl HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} PATH_SUFFIXES ../lib REQUIRED)

add_executable(nccl_trainer trainer.cu)
target_link_libraries(nccl_trainer PRIVATE gradwatch::shim MPI::MPI_CXX "${NCCL_LIBRARY}")
