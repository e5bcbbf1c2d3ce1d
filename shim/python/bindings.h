// Each adds classes to gradwatch._core.
#pragma once

#include <nanobind/nanobind.h>

namespace gradwatch::python {

void BindRank(nanobind::module_& module);
void BindPasses(nanobind::module_& module);
void BindOwnGradients(nanobind::module_& module);
void BindSnapshot(nanobind::module_& module);

}  // namespace gradwatch::python
