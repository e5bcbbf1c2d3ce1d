find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(SQLite3 3.38 REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)

file(GLOB sources CONFIGURE_DEPENDS *.cc ingest/*.cc merge/*.cc rules/*.cc store/*.cc serve/*.cc cli/*.cc)
list(FILTER sources EXCLUDE REGEX "cli/main.cc$")
add_library(gradwatch_daemon STATIC ${sources})
target_link_libraries(gradwatch_daemon PUBLIC
  gradwatch_proto absl::cleanup nlohmann_json::nlohmann_json SQLite::SQLite3
  PkgConfig::PROMETHEUS PkgConfig::HTTPLIB Threads::Threads)

add_executable(gradwatch cli/main.cc)
target_link_libraries(gradwatch PRIVATE gradwatch_daemon CLI11::CLI11)
if(SKBUILD)
  install(TARGETS gradwatch RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT wheel)
else()
  install(TARGETS gradwatch RUNTIME)
endif()
