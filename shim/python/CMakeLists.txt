find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

function(gradwatch_python_module target cuda)
  set(here "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  file(GLOB sources CONFIGURE_DEPENDS "${here}/*.cc")
  nanobind_add_module(${target} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  # As one unit, which compiles in a third of the time.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_link_libraries(${target} PRIVATE gradwatch_collector ${cuda})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
endfunction()

gradwatch_python_module(_core gradwatch_cuda)
if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION gradwatch COMPONENT python)
  install(FILES _gradwatch_boot.py gradwatch_attach.pth DESTINATION . COMPONENT python)
elseif(GRADWATCH_SANITIZE)
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python/gradwatch")
else()
  # Beside the Python sources, which a checkout imports in place.
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/gradwatch")
endif()
