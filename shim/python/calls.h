// What the bindings share: Python's arguments on the way in, and failures as its exceptions.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "proto/address.h"

namespace gradwatch::python {

// The GPU has been in error since before the call, from work that need not be gradwatch's.
struct EarlierDeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Check(const absl::Status& status) {
  if (absl::IsAborted(status)) throw EarlierDeviceError(std::string(status.message()));
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <class T>
T Unwrap(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

template <class T>
T* Pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline Address ParseAddress(const std::optional<std::string>& text) {
  const absl::StatusOr<Address> address = Address::OfDaemon(text);
  if (!address.ok()) throw std::invalid_argument(std::string(address.status().message()));
  return *address;
}

}  // namespace gradwatch::python
