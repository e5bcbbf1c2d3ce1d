#pragma once

#include <nanobind/nanobind.h>

namespace gradwatch::python {

// Adds the classes Mailbox and RerunOutcome.
void BindMailbox(nanobind::module_& module);

}  // namespace gradwatch::python
