# The kernels themselves, which need only Highway. The tests for Arm build them too.
find_package(hwy CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(scan_sources reader.cc scan.cc summarize.cc samples.cc update.cc weights.cc)
list(TRANSFORM scan_sources PREPEND "${CMAKE_CURRENT_LIST_DIR}/")
add_library(gradwatch_scan OBJECT ${scan_sources})
target_link_libraries(gradwatch_scan PUBLIC hwy::hwy Threads::Threads)
# The loops keep vectors in structs, which rules out the targets whose vectors have no fixed size,
# and they split lanes, which needs EMU128 and not the one-lane SCALAR as the portable target.
# Highway distrusts EMU128 under GCC 12.2 for an operation that is not used here.
target_compile_definitions(gradwatch_scan PUBLIC HWY_BROKEN_EMU128=0
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
