find_package(nlohmann_json 3.11 CONFIG REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS send/*.cc step/*.cc)
gradwatch_library_by_folder(gradwatch_collector ${sources})
target_link_libraries(gradwatch_collector PUBLIC gradwatch_kernels gradwatch_proto
  PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(api)
if(GRADWATCH_PYTHON)
  add_subdirectory(python)
endif()
