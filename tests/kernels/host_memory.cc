#include <cstdlib>

#include "tests/kernels/device.h"

namespace gradwatch::testing {

// Of the exact size, so that AddressSanitizer sees a read past the end.
std::shared_ptr<std::byte> Allocate(size_t bytes) {
  return {static_cast<std::byte*>(std::calloc(Greater<size_t>(bytes, 1), 1)), std::free};
}

}  // namespace gradwatch::testing
