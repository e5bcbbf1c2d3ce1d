// What libFuzzer calls.
#include "tests/fuzz/ingest.h"
#include "tests/fuzz/mutate.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  if (seed % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  std::mt19937 random(seed);
  char* bytes = reinterpret_cast<char*>(data);
  return gradwatch::testing::MutateField({bytes, size}, random).copy(bytes, max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  // On an error, value() ends the process with its message.
  (void)gradwatch::testing::FuzzIngest({reinterpret_cast<const char*>(data), size}).value();
  return 0;
}
