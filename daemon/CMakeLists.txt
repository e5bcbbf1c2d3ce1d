find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp)
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET GLOBAL sqlite3>=3.38)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)
find_package(OpenSSL REQUIRED)
# Debian compiles cpp-httplib into a library; elsewhere it is one header.
pkg_check_modules(HTTPLIB QUIET IMPORTED_TARGET GLOBAL cpp-httplib)
if(HTTPLIB_FOUND)
  set(httplib PkgConfig::HTTPLIB)
else()
  find_package(httplib CONFIG REQUIRED)
  set(httplib httplib::httplib)
endif()

file(GLOB sources CONFIGURE_DEPENDS */*.cc)
list(FILTER sources EXCLUDE REGEX "cli/main.cc$")
gradwatch_library_by_folder(gradwatch_daemon ${sources})
target_link_libraries(gradwatch_daemon PUBLIC
  gradwatch_http_client gradwatch_archive_proto absl::cleanup absl::synchronization absl::time PkgConfig::YAML nlohmann_json::nlohmann_json PkgConfig::SQLITE
  PkgConfig::PROMETHEUS ${httplib} OpenSSL::SSL Threads::Threads)

# The page's one template, with its style and scripts, becomes a string in the binary. So does the file
# that `run --attach` writes.
foreach(file views/page.html views/page.css views/charts.js views/runs.js views/page.js cli/sitecustomize.py)
  cmake_path(GET file FILENAME name)
  string(MAKE_C_IDENTIFIER ${name} name)
  file(READ ${file} ${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
string(CONFIGURE "${page_html}" page @ONLY)
file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
file(CONFIGURE OUTPUT generated/sitecustomize.inc CONTENT "R\"py(@sitecustomize_py@)py\"\n" @ONLY)
target_include_directories(gradwatch_daemon PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")

add_executable(gradwatch cli/main.cc)
target_link_libraries(gradwatch PRIVATE gradwatch_daemon CLI11::CLI11)
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
endif()
install(TARGETS gradwatch RUNTIME DESTINATION "${CMAKE_INSTALL_BINDIR}" COMPONENT daemon)
