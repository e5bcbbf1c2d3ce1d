#include "shim/python/branches.h"

#include <algorithm>

namespace gradwatch::python {
namespace {

constexpr size_t kMaxNodesBetween = 8;  // Of the code between two modules.
constexpr size_t kMaxNodesInside = 4096;
constexpr size_t kMaxEdges = 16;
constexpr uint64_t kDetached = UINT64_MAX;  // The number of every node that ends in a leaf.

bool Has(const std::vector<uint64_t>& numbers, uint64_t number) {
  return std::ranges::find(numbers, number) != numbers.end();
}

uintptr_t AddressOf(nb::handle tensor) { return reinterpret_cast<uintptr_t>(tensor.ptr()); }

}  // namespace

void Branches::AddNeedingGradients(nb::handle value, std::vector<nb::object>& found) const {
  const auto take = [&](nb::handle item) {
    if (tensors_.IsTensor(item) && autograd_.RequiresGrad(item)) found.push_back(nb::borrow(item));
  };
  if (!PyTuple_CheckExact(value.ptr()) && !PyList_CheckExact(value.ptr())) return take(value);
  for (size_t i = 0; i < std::min(nb::len(value), kMaxEdges); ++i) take(value[i]);
}

bool Branches::Enter(uint32_t module, nb::handle args, nb::handle kwargs, bool late,
                     bool in_backward) {
  entered_.erase(module);  // Left by a pass that raised.
  if (!PyTuple_Check(args.ptr())) return false;
  std::vector<nb::object> inputs;
  for (const nb::handle value : nb::borrow<nb::tuple>(args)) AddNeedingGradients(value, inputs);
  const size_t positional = inputs.size();
  if (!kwargs.is_none()) {
    for (const auto [name, value] : nb::borrow<nb::dict>(kwargs))
      AddNeedingGradients(value, inputs);
  }
  if (in_backward && EnterAgain(module, inputs, late)) return true;
  if (starts_.size() < kMaxNodesInside) starts_.emplace_back(first_output_, module);
  const bool contested = contested_.contains(module);
  Entered entered{.whole = true};
  for (const nb::object& input : inputs) {
    const nb::object node = autograd_.NodeOf(input);
    if (node.is_none()) continue;
    if (ContinuesLast(node) && !contested) {
      entered.whole = false;
    } else {
      entered.inputs.emplace(autograd_.NumberOf(node), autograd_.OutputOf(input));
    }
  }
  if (entered.inputs.empty()) return inputs.size() > positional;
  entered.first_node = late ? entered.inputs.rbegin()->first + 1 : autograd_.NextNumber();
  entered_.emplace(module, std::move(entered));
  return true;
}

// Inside the backward pass. Nothing shows who else uses a detached input.
bool Branches::EnterAgain(uint32_t module, std::span<const nb::object> inputs, bool late) {
  std::set<Input> detached;
  for (const nb::object& input : inputs) {
    if (tensors_.IsPlain(input) && autograd_.NodeOf(input).is_none()) {
      detached.emplace(kDetached, AddressOf(input));
    }
  }
  if (detached.empty()) return false;
  const bool whole = detached.size() == inputs.size();
  entered_.emplace(module, Entered{late ? 0 : autograd_.NextNumber(), std::move(detached), whole});
  return true;
}

// Whether it is made from the last module's first output, and from no other output.
bool Branches::ContinuesLast(nb::handle node) {
  std::vector<nb::object> nodes{nb::borrow(node)};
  for (size_t i = 0; i < nodes.size(); ++i) {
    const uint64_t number = autograd_.NumberOf(nodes[i]);
    if (Has(further_outputs_, number)) return false;
    if (Has(last_outputs_, number)) continue;
    if (number < first_output_) {
      const auto user = std::find_if(starts_.rbegin(), starts_.rend(),
                                     [&](const auto& start) { return start.first <= number; });
      if (user != starts_.rend()) contested_.insert(user->second);
      return false;
    }
    if (nodes.size() > kMaxNodesBetween) return false;
    for (const nb::handle next : nodes[i].attr("next_functions")) {
      if (nb::object earlier = next[0]; !earlier.is_none()) nodes.push_back(std::move(earlier));
    }
  }
  return true;
}

Branches::Found Branches::Leave(uint32_t module, std::span<const nb::object> outputs) {
  std::vector<nb::object> nodes;
  for (const nb::object& node : outputs) {
    if (!node.is_none()) nodes.push_back(node);
  }
  if (!nodes.empty()) {
    last_outputs_.clear();
    for (const nb::object& node : nodes) last_outputs_.push_back(autograd_.NumberOf(node));
    // Another module has run since the first output was made, and comes between in backward.
    const bool overtaken = nodes.size() > 1 && last_outputs_[0] < first_output_;
    further_outputs_.assign(last_outputs_.begin() + (overtaken ? 0 : 1), last_outputs_.end());
    first_output_ = *std::ranges::min_element(last_outputs_);
  }
  const auto entered = entered_.extract(module);
  if (entered.empty()) return {};
  return {EdgesTo(entered.mapped(), std::move(nodes)), entered.mapped().whole};
}

std::vector<Branches::Edge> Branches::EdgesTo(const Entered& entered,
                                              std::vector<nb::object> nodes) const {
  // A GPU repeats a checkpointed module on autograd's thread, which has numbers of its own. So a
  // node from before the module can have a number that is lower, or higher, than any inside it.
  const auto is_inside = [&, end = autograd_.NextNumber()](uint64_t number) {
    return number >= entered.first_node && number < end;
  };
  std::set<uint64_t> seen;
  std::erase_if(nodes, [&](const nb::object& node) {
    const uint64_t number = autograd_.NumberOf(node);
    return !is_inside(number) || !seen.insert(number).second;
  });
  std::vector<Edge> edges;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes.size() > kMaxNodesInside) return {};
    const nb::tuple next = nb::borrow<nb::tuple>(nodes[i].attr("next_functions"));
    for (size_t position = 0; position < next.size(); ++position) {
      nb::object earlier = next[position][0];
      if (earlier.is_none()) continue;
      const uint64_t number = autograd_.NumberOf(earlier);
      Input input{number, nb::cast<uintptr_t>(next[position][1])};
      if (number == kDetached)
        input.second = AddressOf(nb::getattr(earlier, "variable", nb::none()));
      if (entered.inputs.contains(input)) {
        edges.push_back({nodes[i], position});
      } else if (is_inside(number) && seen.insert(number).second) {
        nodes.push_back(std::move(earlier));
      }
    }
  }
  return edges.size() <= kMaxEdges ? edges : std::vector<Edge>();
}

void Branches::BeginStep() {
  entered_.clear();
  starts_.clear();
}

}  // namespace gradwatch::python
