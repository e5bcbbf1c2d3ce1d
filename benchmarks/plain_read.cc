// The least that any statistic must do: read the memory once. cpu_kernels.py loads it.
#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
__attribute__((target_clones("avx2", "default")))
#endif
static uint64_t
OrOfLines(const char* data, size_t bytes, bool prefetch) {
  // Without AVX-512, GCC would keep a vector of a whole line on the stack, which is slower.
  using Half = uint64_t __attribute__((vector_size(32), aligned(1), may_alias));
  Half low = {};
  Half high = {};
  for (size_t i = 0; i + 2 * sizeof(Half) <= bytes; i += 2 * sizeof(Half)) {
    if (prefetch) __builtin_prefetch(data + i + 4096);
    low |= reinterpret_cast<const Half*>(data + i)[0];
    high |= reinterpret_cast<const Half*>(data + i)[1];
  }
  low |= high;
  return low[0] | low[1] | low[2] | low[3];
}

extern "C" __attribute__((visibility("default"))) uint64_t PlainRead(const char* data, size_t bytes,
                                                                     bool prefetch) {
  return OrOfLines(data, bytes, prefetch);
}
