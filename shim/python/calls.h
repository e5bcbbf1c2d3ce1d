// What the bindings share: Python's arguments on the way in, and failures as its exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "proto/address.h"

namespace gradwatch::python {

namespace nb = nanobind;

// The GPU has been in error since before the call, from work that need not be gradwatch's.
struct EarlierDeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;

  static inline nb::handle python_type;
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

// Runs `action`, and gives what it throws to `fail` as a Python exception. Ctrl-C passes through.
template <class Action>
void Guarded(nb::object fail, Action action) {
  try {
    action();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(error.value());
  } catch (const EarlierDeviceError& error) {
    fail(EarlierDeviceError::python_type(error.what()));
  } catch (const std::exception& error) {
    fail(nb::handle(PyExc_RuntimeError)(error.what()));
  }
}

// An attribute's name, which is looked up faster for being interned.
inline nb::object Interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

inline bool IsTrue(const nb::object& flag) { return flag.is(Py_True); }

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
