add_library(gradwatch_base STATIC file_lock.cc names.cc rank_ranges.cc seal.cc text.cc units.cc utf16.cc)
target_link_libraries(gradwatch_base PUBLIC absl::statusor absl::strings absl::str_format)

# Apart, so that a training process does not load libcurl.
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET GLOBAL libcurl>=7.75)
add_library(gradwatch_http_client STATIC http_client.cc)
target_link_libraries(gradwatch_http_client PUBLIC gradwatch_base PRIVATE PkgConfig::CURL)
