#include <vector>

#include "shim/python/bindings.h"
#include "shim/python/calls.h"

namespace gradwatch::python {
namespace {

// What a model and its optimizers held when this was made. It is the cheap check that renews the
// plan of a step: for modules and parameters that are added, replaced, built lazily, frozen,
// unfrozen, or newly optimized.
class Snapshot {
 public:
  // `modules` and `parameters` are lists of the dicts in which modules keep those.
  Snapshot(nb::list modules, nb::list parameters, nb::list optimizers)
      : modules_(std::move(modules)),
        parameters_(std::move(parameters)),
        optimizers_(std::move(optimizers)) {
    Visit([&](nb::handle member, bool trained) {
      held_.push_back({nb::borrow(member), member.type(), trained});
    });
  }

  bool Changed() const {
    size_t count = 0;
    bool same = true;
    Visit([&](nb::handle member, bool trained) {
      const Held* const then = count < held_.size() ? &held_[count] : nullptr;
      same &= then != nullptr && member.is(then->member) && member.type().is(then->type) &&
              trained == then->trained;
      ++count;
    });
    return !same || count != held_.size();
  }

  // For Python's collector, which thus knows of every reference to a model.
  static int Traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const Snapshot& snapshot = *nb::inst_ptr<Snapshot>(self);
    for (const nb::list* each :
         {&snapshot.modules_, &snapshot.parameters_, &snapshot.optimizers_}) {
      Py_VISIT(each->ptr());
    }
    for (const Held& each : snapshot.held_) Py_VISIT(each.member.ptr());
    return 0;
  }

 private:
  struct Held {
    nb::object member;
    nb::handle type;  // A lazy parameter changes its class when it is built.
    bool trained;
  };

  template <class Action>
  static void VisitValues(nb::handle table, Action action) {
    if (!PyDict_Check(table.ptr())) {  // TorchScript has tables of its own.
      for (const nb::handle value : table.attr("values")()) action(value);
      return;
    }
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, nullptr, &value) != 0;) action(value);
  }

  template <class Action>
  void Visit(Action action) const {
    for (const nb::handle table : modules_) {
      VisitValues(table, [&](nb::handle module) { action(module, false); });
    }
    for (const nb::handle table : parameters_) {
      VisitValues(table, [&](nb::handle each) {
        action(each, !each.is_none() && IsTrue(each.attr(requires_grad_)));
      });
    }
    for (const nb::handle optimizer : optimizers_) {
      for (const nb::handle group : optimizer.attr("param_groups")) {
        for (const nb::handle each : group["params"]) action(each, false);
      }
    }
  }

  const nb::list modules_, parameters_, optimizers_;
  const nb::object requires_grad_ = Interned("requires_grad");
  std::vector<Held> held_;
};

}  // namespace

void BindSnapshot(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(&Snapshot::Traverse)}, {}};
  nb::class_<Snapshot>(module, "Snapshot", nb::type_slots(slots))
      .def(nb::init<nb::list, nb::list, nb::list>())
      .def("changed", &Snapshot::Changed);
}

}  // namespace gradwatch::python
