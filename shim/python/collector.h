#pragma once

#include <nanobind/nanobind.h>

namespace gradwatch::python {

// Adds the class Collector.
void BindCollector(nanobind::module_& module);

}  // namespace gradwatch::python
