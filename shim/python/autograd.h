#pragma once

#include <cstdint>

#include "shim/python/calls.h"

namespace gradwatch::python {

// What the hooks ask PyTorch. `names` is the package's module of PyTorch's private names.
class Autograd {
 public:
  explicit Autograd(nb::handle names)
      : graph_task_id_(names.attr("graph_task_id")),
        sequence_number_(names.attr("sequence_number")),
        next_sequence_number_(names.attr("next_sequence_number")),
        base_(names.attr("base")) {}

  // The id of the backward pass that is running on this thread, or -1.
  int64_t Task() const { return nb::cast<int64_t>(graph_task_id_()); }
  bool InBackward() const { return Task() != -1; }

  // Each thread numbers the nodes that it makes.
  uint64_t NumberOf(nb::handle node) const { return nb::cast<uint64_t>(sequence_number_(node)); }
  uint64_t NextNumber() const { return nb::cast<uint64_t>(next_sequence_number_()); }

  // Each of these may be None.
  nb::object NodeOf(nb::handle tensor) const { return tensor.attr(grad_fn_); }
  nb::object BaseOf(nb::handle tensor) const { return base_(tensor); }
  nb::object GradOf(nb::handle tensor) const { return tensor.attr(grad_); }

  size_t OutputOf(nb::handle tensor) const { return nb::cast<size_t>(tensor.attr(output_nr_)); }
  bool RequiresGrad(nb::handle tensor) const { return IsTrue(tensor.attr(requires_grad_)); }

 private:
  const nb::object graph_task_id_, sequence_number_, next_sequence_number_, base_;
  const nb::object grad_fn_ = Interned("grad_fn");
  const nb::object grad_ = Interned("grad");
  const nb::object output_nr_ = Interned("output_nr");
  const nb::object requires_grad_ = Interned("requires_grad");
};

}  // namespace gradwatch::python
