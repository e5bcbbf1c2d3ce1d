// The least that any statistic must do: read the memory once. kernels.py loads it.
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static uint64_t
OrOfLines(const char* data, size_t bytes) {
  using Line = uint64_t __attribute__((vector_size(64)));
  Line all = {};
  for (size_t i = 0; i + sizeof(Line) <= bytes; i += sizeof(Line)) {
    __builtin_prefetch(data + i + 4096);
    Line line;
    std::memcpy(&line, data + i, sizeof(line));
    all |= line;
  }
  return all[0] | all[1] | all[2] | all[3] | all[4] | all[5] | all[6] | all[7];
}

extern "C" __attribute__((visibility("default"))) uint64_t PlainRead(const char* data,
                                                                     size_t bytes) {
  return OrOfLines(data, bytes);
}
