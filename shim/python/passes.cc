// The bodies of the hooks on modules, and of those on their outputs' gradients.
//
// A tensor is read inside its hook and no reference to it is kept, since an in-place operation may
// change it next. Hooks add nothing to autograd's graph, and return nothing.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shim/python/bindings.h"
#include "shim/python/branches.h"
#include "shim/python/rank.h"
#include "shim/python/text.h"

namespace gradwatch::python {
namespace {

constexpr size_t kMaxTensorsInValue = 16;
constexpr int kMaxDepth = 6;
constexpr size_t kMaxRemembered = 65536;

enum class Flow : uint8_t { kOutputs, kInputs, kModelInputs };

// A place where tensors are observed. The first has the site's name; others add their path.
struct Site {
  std::string name;
  Flow flow;
  uint32_t value_id;
  uint32_t grad_id;
  // A hook before a module costs as much as all the rest, and most modules can do without one.
  bool needs_entry = false;
  std::optional<uint64_t> entered_at;  // How many modules had been left when that hook ran.
};

// The floating-point tensors in a value, and their paths.
struct Leaves {
  std::vector<nb::object> tensors;
  std::vector<nb::object> nodes;   // Each may be None.
  std::vector<std::string> paths;  // Of all but the first.
};

// `host` is the package's reader of passes. It is asked about all that happens once in a pass, or
// seldom, and is told of errors. Hooks run on any thread, with the GIL.
class Passes : public std::enable_shared_from_this<Passes> {
 public:
  Passes(nb::object rank, nb::object host, nb::handle names)
      : rank_object_(std::move(rank)),
        rank_(nb::cast<TensorRank&>(rank_object_)),
        host_(std::move(host)),
        fail_(host_.attr("fail")),
        autograd_(names),
        branches_(autograd_, rank_.reader()),
        is_compiling_(host_.attr("is_compiling")),
        is_tracing_(names.attr("is_tracing")) {}

  Site SiteOf(const std::string& name, Flow flow) {
    const bool outputs = flow == Flow::kOutputs;
    const uint32_t value_id = rank_.IdOf(outputs ? Kind::kActivation : Kind::kInput, name);
    return {name, flow, value_id,
            rank_.IdOf(outputs ? Kind::kActivationGrad : Kind::kInputGrad, name)};
  }

  void BeginStep(bool sees_model_inputs) {
    const shim::Collector& schedule = *rank_.collector();
    due_ = {Due{schedule.Sends(Kind::kActivation), schedule.Sends(Kind::kActivationGrad)},
            Due{schedule.Sends(Kind::kInput), schedule.Sends(Kind::kInputGrad)},
            Due{sees_model_inputs && schedule.Sends(Kind::kInput, true),
                sees_model_inputs && schedule.Sends(Kind::kInputGrad, true)}};
    branches_.BeginStep();
    BeginPass();
  }

  void BeginPass() {
    seen_nodes_.clear();
    model_inputs_.clear();
    ticket_.reset();
    ++pass_;
  }

  bool IsDue(Flow flow, bool grads) const { return grads ? DueIn(flow).grads : DueIn(flow).values; }

  void Enter(Site& site, nb::handle args, nb::handle kwargs) {
    Run(args, [&] {
      site.entered_at = left_;
      NoteEntry(site, args, kwargs, false, autograd_.InBackward());
      if (sampling) host_.attr("enter_sampled")(site.name);
    });
  }

  void Leave(Site& site, nb::handle args, nb::handle output) {
    Run(output, [&] {
      const std::optional<uint64_t> entered_at = std::exchange(site.entered_at, {});
      const bool in_backward = autograd_.InBackward();
      if (!entered_at) NoteEntry(site, args, nb::none(), true, in_backward);
      site.needs_entry |= entered_at && *entered_at != left_;  // It holds other observed modules.
      ++left_;
      if (sampling) host_.attr("leave_sampled")(site.name);
      const Leaves leaves = LeavesOf(output);
      // Evaluations and recomputations do not use the answer, and generation makes many passes.
      const bool is_first_forward = !in_backward && in_training_pass.value_or(true);
      SeeLeaves(site, leaves, in_backward, is_first_forward && !TakesOnlyObserved(args));
      if (SeesBranches()) Guarded(fail_branches, [&] { HookBranches(site, leaves); });
    });
  }

  void See(const Site& site, nb::handle value) {
    Run(value, [&] { SeeLeaves(site, LeavesOf(value), autograd_.InBackward(), false); });
  }

  // Tells the rank which gradients have had their hooks set since the last call.
  void ExpectGradients() {
    rank_.collector()->Expect(awaited_);
    is_awaited_.assign(is_awaited_.size(), false);
    awaited_.clear();
  }

  // From a gradient hook. A pass's hooks hold its ticket, which is so freed with the pass's graph.
  void SeeGradient(uint32_t id, nb::handle gradient, nb::handle ticket, uint64_t pass) {
    if (!rank_.on || !fail_.is_valid()) return;
    Guarded(fail_, [&] {
      const std::pair now(autograd_.Task(), pass);
      if (std::exchange(redeemed_, now) != now) {
        scale_ = host_.attr("loss_scale")();
        if (ticket.is_valid() && !ticket.is_none()) ticket.attr("redeem")();
      }
      if (scale_.is_valid()) rank_.Observe(id, gradient, nb::object(scale_));
    });
  }

  // These refer back to the model.
  void Close() {
    for (nb::object* each : {&fail_, &ticket_, &scale_}) each->reset();
    fail_branches = nb::none();
  }

  std::optional<bool> in_training_pass;   // Empty outside the model's own forward.
  nb::object fail_branches = nb::none();  // None while they are not observed.
  bool sampling = false;                  // Whether the host hears of each module.
  bool inspecting = false;                // Whether it is shown each value.

 private:
  struct Due {
    bool values = false;
    bool grads = false;
  };

  const Due& DueIn(Flow flow) const { return due_[static_cast<size_t>(flow)]; }
  bool SeesBranches() const { return !fail_branches.is_none() && DueIn(Flow::kOutputs).grads; }

  // Unless a compiler is tracing. One that runs the hooks gives them no plain tensors as `value`.
  template <class Action>
  void Run(nb::handle value, Action action) {
    if (!rank_.on || !fail_.is_valid()) return;
    Guarded(fail_, [&] {
      while (PyTuple_Check(value.ptr()) && nb::len(value) > 0)
        value = PyTuple_GetItem(value.ptr(), 0);
      const bool compiling = !rank_.reader().IsPlain(value) && IsTrue(is_compiling_());
      if (!compiling && !IsTrue(is_tracing_())) action();
    });
  }

  void NoteEntry(Site& site, nb::handle args, nb::handle kwargs, bool late, bool in_backward) {
    if (!in_training_pass) host_.attr("enter_outside_model")(site.name);
    if (!SeesBranches()) return;
    Guarded(fail_branches, [&] {
      site.needs_entry |= branches_.Enter(site.value_id, args, kwargs, late, in_backward);
    });
  }

  void Remember(const Site& site, nb::handle tensor, nb::handle node) {
    if (seen_nodes_.size() + model_inputs_.size() >= kMaxRemembered) return;
    if (!node.is_none()) {
      seen_nodes_.insert(autograd_.NumberOf(node));
    } else if (site.flow == Flow::kModelInputs) {
      model_inputs_.push_back(tensor.ptr());
    }
  }

  // Whether a module's arguments are the very tensors that were observed earlier in this pass. If
  // not, the code that made them may be the origin of what first shows in that module.
  bool TakesOnlyObserved(nb::handle args) const {
    if (!PyTuple_Check(args.ptr()) || nb::len(args) == 0) return false;
    for (const nb::handle each : nb::borrow<nb::tuple>(args)) {
      if (!rank_.reader().IsTensor(each)) continue;
      if (const nb::object node = autograd_.NodeOf(each); !node.is_none()) {
        if (!seen_nodes_.contains(autograd_.NumberOf(node))) return false;
      } else if (IsTrue(each.attr(is_floating_point_)()) &&
                 std::ranges::count(model_inputs_, each.ptr()) == 0) {
        return false;
      }
    }
    return true;
  }

  Leaves LeavesOf(nb::handle value) const {
    Leaves leaves;
    AddLeaves(value, "", 0, leaves);
    return leaves;
  }

  void AddLeaves(nb::handle value, const std::string& path, int depth, Leaves& leaves) const {
    if (leaves.tensors.size() == kMaxTensorsInValue || value.is_none()) return;
    if (rank_.reader().IsTensor(value)) {
      nb::object node = autograd_.NodeOf(value);  // Only floating-point tensors have one.
      if (!node.is_none() || IsTrue(value.attr(is_floating_point_)()) ||
          IsTrue(value.attr("is_complex")())) {
        if (!leaves.tensors.empty()) leaves.paths.push_back(path);
        leaves.tensors.push_back(nb::borrow(value));
        leaves.nodes.push_back(std::move(node));
      }
    } else if (depth == kMaxDepth) {
      return;
    } else if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
      size_t index = 0;
      for (const nb::handle item : value) {
        AddLeaves(item, absl::StrCat(path, "[", index++, "]"), depth + 1, leaves);
      }
    } else if (!PyLong_Check(value.ptr()) && !PyFloat_Check(value.ptr())) {
      for (const nb::handle pair : host_.attr("items_of")(value)) {
        AddLeaves(pair[1], absl::StrCat(path, "[", Bytes(nb::str(pair[0])), "]"), depth + 1,
                  leaves);
      }
    }
  }

  // Checkpointing runs forward again inside backward. That pass is not counted, but in the
  // reentrant mode it is the only one whose tensors get gradients.
  void SeeLeaves(const Site& site, const Leaves& leaves, bool recomputing, bool after_code) {
    if (!DueIn(site.flow).values && !DueIn(site.flow).grads) return;
    if (!(in_training_pass ? *in_training_pass : IsTrue(host_.attr("is_training")()))) {
      return rank_.ObserveEvaluation(site.value_id,
                                     leaves.tensors.empty() ? nb::none() : leaves.tensors.front());
    }
    for (size_t i = 0; i < leaves.tensors.size(); ++i) {
      if (i == 0) {
        SeeTensor(site, leaves.tensors[i], leaves.nodes[i], recomputing, after_code);
      } else {
        SeeTensor(SiteOf(site.name + leaves.paths[i - 1], site.flow), leaves.tensors[i],
                  leaves.nodes[i], recomputing, after_code);
      }
    }
  }

  void SeeTensor(const Site& site, nb::handle tensor, nb::handle node, bool recomputing,
                 bool after_code) {
    // A batch that the model itself moves to the GPU would cost a pass on the host.
    if (DueIn(site.flow).values && !recomputing &&
        (site.flow != Flow::kModelInputs || IsTrue(host_.attr("is_on_device")(tensor)))) {
      rank_.Observe(site.value_id, tensor, nb::none(), shim::Tag::kNone, after_code);
      Remember(site, tensor, node);
      if (inspecting) host_.attr("inspect_value")(site.name, tensor);
    }
    if (!DueIn(site.flow).grads) return;
    if (!node.is_none()) {
      Await(site.grad_id);
      if (!recomputing && !ticket_.is_valid()) ticket_ = host_.attr("ticket")();
      HookGradient(site.grad_id, tensor, node, recomputing ? nb::object() : ticket_);
    } else if (autograd_.RequiresGrad(tensor) && !rank_.reader().IsParameter(tensor)) {
      host_.attr("hook_leaf")(site.grad_id, tensor);
    }
  }

  void Await(uint32_t id) {
    if (id == shim::kShed) return;
    if (id >= is_awaited_.size()) is_awaited_.resize(id + 1);
    if (!is_awaited_[id]) awaited_.push_back(id);
    is_awaited_[id] = true;
  }

  void HookGradient(uint32_t id, nb::handle tensor, nb::handle node, const nb::object& ticket);
  void HookBranches(const Site& site, const Leaves& outputs);

  const nb::object rank_object_;
  TensorRank& rank_;
  const nb::object host_;  // A weak proxy, since the host owns the model.
  nb::object fail_;        // Null once this is closed.
  const Autograd autograd_;
  Branches branches_;
  const nb::object is_compiling_, is_tracing_;
  const nb::object is_floating_point_ = Interned("is_floating_point");
  const nb::object register_prehook_ = Interned("register_prehook");
  std::array<Due, 3> due_{};      // By Flow.
  std::vector<bool> is_awaited_;  // By id.
  std::vector<uint32_t> awaited_;
  // What this pass has observed. Holding a node or a tensor would keep it alive.
  std::set<uint64_t> seen_nodes_;
  std::vector<const PyObject*> model_inputs_;
  uint64_t left_ = 0;  // How many modules have returned.
  nb::object ticket_;  // Of the latest pass.
  uint64_t pass_ = 0;  // Counts passes from 1.
  std::pair<int64_t, uint64_t>
      redeemed_{};    // The backward pass, and the pass, of the last gradient.
  nb::object scale_;  // The loss scale then.
};

// A hook on one of autograd's nodes, which is given a tuple of gradients.
struct GradientHook {
  std::shared_ptr<Passes> passes;
  uint32_t id;
  size_t position;
  nb::object ticket;
  uint64_t pass = 0;
  std::shared_ptr<bool> fired;  // If the tensor is a view, and its base has a hook too.
  bool on_base = false;

  void operator()(const nb::tuple& gradients, nb::handle /*those_it_got*/) const {
    if (fired && on_base && *fired) return;
    if (fired && !on_base) *fired = true;
    if (position < gradients.size()) passes->SeeGradient(id, gradients[position], ticket, pass);
  }
};

// On the node and not the tensor, to see the gradient after the tensor's own hooks.
void Passes::HookGradient(uint32_t id, nb::handle tensor, nb::handle node,
                          const nb::object& ticket) {
  GradientHook hook{shared_from_this(), id, autograd_.OutputOf(tensor), ticket,
                    ticket.is_valid() ? pass_ : 0};
  // Changing a view in place (a Linear on 3-D input, then ReLU) takes its node out of the graph.
  // Its base's node stays, and gets the same gradient if the view is all of it.
  const nb::object base = autograd_.BaseOf(tensor);
  const nb::object base_node = base.is_none() ? base : autograd_.NodeOf(base);
  if (!base_node.is_none() && base.attr("numel")().equal(tensor.attr("numel")())) {
    hook.fired = std::make_shared<bool>(false);
    GradientHook on_base = hook;
    on_base.position = autograd_.OutputOf(base);
    on_base.on_base = true;
    base_node.attr(register_prehook_)(std::move(on_base));
  }
  node.attr(register_prehook_)(std::move(hook));
}

void Passes::HookBranches(const Site& site, const Leaves& outputs) {
  const auto [edges, whole] = branches_.Leave(site.value_id, outputs.nodes);
  if (edges.empty()) return;
  const uint32_t id = rank_.IdOf(Kind::kBranchGrad, whole ? site.name : site.name + "[part]");
  for (const auto& [node, position] : edges) {
    node.attr("register_hook")(GradientHook{shared_from_this(), id, position});
  }
}

// A Site, with the Passes that it belongs to.
struct BoundSite {
  std::shared_ptr<Passes> passes;
  Site site;
};

}  // namespace

void BindPasses(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::enum_<Flow>(module, "Flow")
      .value("outputs", Flow::kOutputs)
      .value("inputs", Flow::kInputs)
      .value("model_inputs", Flow::kModelInputs);
  nb::class_<GradientHook>(module, "GradientHook")
      .def("__call__", &GradientHook::operator(), "made"_a, "got"_a = nb::none());
  nb::class_<BoundSite>(module, "Site")
      .def_prop_ro("value_id", [](const BoundSite& self) { return self.site.value_id; })
      .def_prop_ro("needs_entry", [](const BoundSite& self) { return self.site.needs_entry; })
      .def_prop_ro("grad_id", [](const BoundSite& self) { return self.site.grad_id; })
      .def(
          "enter",
          [](BoundSite& self, nb::handle args, nb::handle kwargs) {
            self.passes->Enter(self.site, args, kwargs);
          },
          "args"_a.none(), "kwargs"_a.none())
      .def(
          "leave",
          [](BoundSite& self, nb::handle args, nb::handle output) {
            self.passes->Leave(self.site, args, output);
          },
          "args"_a.none(), "output"_a.none())
      .def(
          "see",
          [](const BoundSite& self, nb::handle value) { self.passes->See(self.site, value); },
          "value"_a.none());
  nb::class_<Passes>(module, "Passes")
      .def(nb::new_([](nb::object rank, nb::object host, nb::handle names) {
        return std::make_shared<Passes>(std::move(rank), std::move(host), names);
      }))
      .def("site",
           [](Passes& self, const nb::str& name, Flow flow) {
             return BoundSite{self.shared_from_this(), self.SiteOf(Bytes(name), flow)};
           })
      .def("begin_step", &Passes::BeginStep)
      .def("begin_pass", &Passes::BeginPass)
      .def("is_due", &Passes::IsDue)
      .def("expect_gradients", &Passes::ExpectGradients)
      .def("close", &Passes::Close)
      .def_rw("in_training_pass", &Passes::in_training_pass, nb::arg().none())
      .def_rw("fail_branches", &Passes::fail_branches, nb::arg().none())
      .def_rw("sampling", &Passes::sampling)
      .def_rw("inspecting", &Passes::inspecting);
}

}  // namespace gradwatch::python
