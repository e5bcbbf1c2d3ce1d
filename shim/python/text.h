#pragma once

#include <nanobind/nanobind.h>

#include <string>

namespace gradwatch::python {

// Python's strings may hold lone surrogates, from names that were not UTF-8.
inline std::string Bytes(const nanobind::str& text) {
  Py_ssize_t size = 0;
  if (const char* const utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {utf8, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  const auto bytes =
      nanobind::cast<nanobind::bytes>(text.attr("encode")("utf-8", "backslashreplace"));
  return {bytes.c_str(), bytes.size()};
}

inline std::string Bytes(const nanobind::bytes& path) { return {path.c_str(), path.size()}; }

}  // namespace gradwatch::python
