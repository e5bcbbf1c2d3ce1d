# Newer protobuf has a package of its own. Debian's gRPC package needs programs that it does not
# install, so gRPC is found through pkg-config.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET GLOBAL grpc++)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)

set(generated "${CMAKE_CURRENT_BINARY_DIR}/gradwatch/v1/ingest")
add_custom_command(
  OUTPUT ${generated}.pb.cc ${generated}.pb.h ${generated}.grpc.pb.cc ${generated}.grpc.pb.h
  COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}"
          --cpp_out "${CMAKE_CURRENT_BINARY_DIR}" --grpc_out "${CMAKE_CURRENT_BINARY_DIR}"
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} gradwatch/v1/ingest.proto
  DEPENDS gradwatch/v1/ingest.proto)

add_library(gradwatch_proto STATIC
  address.cc batch_codec.cc step_codec.cc tls.cc unheard_file.cc
  ${generated}.pb.cc ${generated}.grpc.pb.cc)
target_include_directories(gradwatch_proto SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(gradwatch_proto PUBLIC
  gradwatch_base PkgConfig::GRPC protobuf::libprotobuf)

# Apart, since only the daemon reads and writes it.
set(archive "${CMAKE_CURRENT_BINARY_DIR}/gradwatch/v1/archive")
add_custom_command(
  OUTPUT ${archive}.pb.cc ${archive}.pb.h
  COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}"
          --cpp_out "${CMAKE_CURRENT_BINARY_DIR}" gradwatch/v1/archive.proto
  DEPENDS gradwatch/v1/archive.proto)
add_library(gradwatch_archive_proto STATIC ${archive}.pb.cc)
target_link_libraries(gradwatch_archive_proto PUBLIC gradwatch_proto)
