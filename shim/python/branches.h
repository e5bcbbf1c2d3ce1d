#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "shim/python/autograd.h"
#include "shim/python/tensor_reader.h"

namespace gradwatch::python {

// Finds where a module adds to the gradient of an input that other modules may share.
//
// Autograd sums those parts before any hook on the input sees them, so the sum cannot show which
// branch made a NaN. A module that only continues the first output of the module before it needs
// none of this. A further output counts as shared, since the module that returned it may use it
// too.
//
// Nodes are known by their sequence numbers, since holding one would keep its graph alive.
// Reentrant checkpointing repeats a module on detached inputs, which are known by their addresses.
class Branches {
 public:
  struct Edge {
    nb::object node;
    size_t position;  // Among the gradients that the node makes.
  };
  struct Found {
    std::vector<Edge> edges;
    bool whole = false;  // They lead to all of the module's inputs.
  };

  // Both must outlive this. A module is known by a number of the caller's.
  Branches(const Autograd& autograd, const TensorReader& tensors)
      : autograd_(autograd), tensors_(tensors) {}

  // It may be called `late`, just before Leave. Returns whether it should not be: the module
  // branches, or takes a tensor that needs a gradient by keyword.
  bool Enter(uint32_t module, nb::handle args, nb::handle kwargs, bool late, bool in_backward);
  // `outputs` are the nodes of the module's outputs, or None.
  Found Leave(uint32_t module, std::span<const nb::object> outputs);
  void BeginStep();

 private:
  using Input = std::pair<uint64_t, uintptr_t>;  // A node's number, and which output of it.

  struct Entered {
    uint64_t first_node;
    std::set<Input> inputs;  // Those to observe.
    bool whole;
  };

  void AddNeedingGradients(nb::handle value, std::vector<nb::object>& found) const;
  bool EnterAgain(uint32_t module, std::span<const nb::object> inputs, bool late);
  bool ContinuesLast(nb::handle node);
  std::vector<Edge> EdgesTo(const Entered& entered, std::vector<nb::object> nodes) const;

  const Autograd& autograd_;
  const TensorReader& tensors_;
  std::vector<uint64_t> last_outputs_;
  uint64_t first_output_ = 0;              // The least of them.
  std::vector<uint64_t> further_outputs_;  // Those of them that count as shared.
  std::map<uint32_t, Entered> entered_;
  // This step's modules, each after the first output of the module before it.
  std::vector<std::pair<uint64_t, uint32_t>> starts_;
  // Those that continue the module before them, whose output a later one has also used.
  std::set<uint32_t> contested_;
};

}  // namespace gradwatch::python
