find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp)
find_package(SQLite3 3.38 REQUIRED)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)

file(GLOB sources CONFIGURE_DEPENDS *.cc ingest/*.cc merge/*.cc rules/*.cc replay/*.cc store/*.cc serve/*.cc cli/*.cc)
list(FILTER sources EXCLUDE REGEX "cli/main.cc$")
add_library(gradwatch_daemon STATIC ${sources})
target_link_libraries(gradwatch_daemon PUBLIC
  gradwatch_proto absl::cleanup absl::time PkgConfig::YAML nlohmann_json::nlohmann_json SQLite::SQLite3
  PkgConfig::PROMETHEUS PkgConfig::HTTPLIB Threads::Threads)

# The page's one template, with its style and script, becomes a string in the binary.
foreach(part html css js)
  file(READ serve/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS serve/page.${part})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
target_include_directories(gradwatch_daemon PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")

add_executable(gradwatch cli/main.cc)
target_link_libraries(gradwatch PRIVATE gradwatch_daemon CLI11::CLI11)
install(TARGETS gradwatch RUNTIME)
