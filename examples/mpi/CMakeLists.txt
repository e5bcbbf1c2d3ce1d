cmake_minimum_required(VERSION 3.22)
project(mpi_trainer LANGUAGES CXX)

find_package(gradwatch REQUIRED)
find_package(MPI REQUIRED)

add_executable(mpi_trainer trainer.cc)
target_compile_features(mpi_trainer PRIVATE cxx_std_20)
target_link_libraries(mpi_trainer PRIVATE gradwatch::shim MPI::MPI_CXX)
