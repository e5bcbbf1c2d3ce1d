#include <nanobind/stl/optional.h>

#include <optional>
#include <vector>

#include "shim/python/autograd.h"
#include "shim/python/bindings.h"
#include "shim/python/rank.h"

namespace gradwatch::python {
namespace {

// The bodies of the hooks that read this rank's own gradients under one DDP.
//
// DDP reduces a copy of each gradient, and writes the result back in a callback, when the backward
// pass ends. So gradients are held until a bucket is full, and are read together, at the latest in
// a callback just before DDP's. DDP queues its own callback at its last gradient, so DDP's runs
// later.
//
// Most models give every parameter a gradient, in one pass, which then stays untouched until the
// pass ends. Once a step has shown that, only the parameter that came last needs a hook.
class BucketedGradients {
 public:
  // Also bounds the memory that holding keeps from being freed.
  static constexpr size_t kDefaultBucketBytes = 25 << 20;

  BucketedGradients(nb::object rank, nb::handle ddp, nb::object loss_scale, nb::object fail,
                    nb::handle names)
      : rank_object_(std::move(rank)),
        rank_(nb::cast<TensorRank&>(rank_object_)),
        loss_scale_(std::move(loss_scale)),
        fail_(std::move(fail)),
        autograd_(names),
        queue_callback_(names.attr("queue_callback")),
        version_(names.attr("version")),
        hooks_of_(names.attr("accumulation_hooks")),
        one_hook_will_do_(!IsTrue(ddp.attr("gradient_as_bucket_view")) &&
                          !IsTrue(ddp.attr("find_unused_parameters"))) {
    nb::try_cast(nb::getattr(ddp, "bucket_bytes_cap", nb::none()), bucket_bytes_);
  }

  // `early` says that DDP may write to gradients before our callback. Returns the parameter whose
  // hook will do for all of them from now on, or None.
  nb::object BeginStep(bool early) {
    early_ = early;
    in_use_ = nb::list();
    // Reentrant checkpointing makes several passes, none of which reaches every parameter.
    if (!one_hook_will_do_ || hooks == 0 || hooks != arrived_.size()) return nb::none();
    hooks = 0;
    return arrived_.back().parameter;
  }

  // A parameter that is not reported has no id. It may be the one that ends DDP's pass.
  void AfterGradient(std::optional<uint32_t> id, nb::handle parameter) {
    Guarded(fail_, [&] {
      if (const int64_t task = autograd_.Task(); std::exchange(task_, task) != task) {
        arrived_.clear();
        BeforeDdpWrites([this] { AfterBackward(); });
      }
      arrived_.push_back({id, nb::borrow(parameter)});
      const nb::object gradient = autograd_.GradOf(parameter);
      if (!id || gradient.is_none()) return;
      // DDP divides and sums a view of a bucket in place, and another hook may change any gradient.
      if (early_ || !autograd_.BaseOf(gradient).is_none() || IsTrue(gradient.attr("is_sparse")) ||
          nb::len(hooks_of_(parameter)) > 1) {
        one_hook_will_do_ = false;
        return rank_.Observe(*id, gradient, loss_scale_());
      }
      if (const uintptr_t stream = rank_.CurrentStream(); stream != stream_) {
        Flush();
        stream_ = stream;
      }
      ids_.push_back(*id);
      held_.append(gradient);
      bytes_ += nb::cast<size_t>(gradient.attr("nbytes"));
      if (bytes_ >= bucket_bytes_) Flush();
    });
  }

  void AfterLastGradient(nb::handle parameter) {
    Guarded(fail_, [&] {
      const nb::object witness = autograd_.GradOf(parameter);
      if (witness.is_none()) return;
      BeforeDdpWrites(
          [this, witness, then = version_(witness)] { ReadAll(version_(witness).equal(then)); });
    });
  }

  void Flush() {
    bytes_ = 0;
    if (ids_.empty()) return;
    rank_.ObserveMany(std::exchange(ids_, {}), std::exchange(held_, {}), loss_scale_(), stream_);
  }

  size_t hooks = 0;  // How many parameters call AfterGradient.

 private:
  struct Arrival {
    std::optional<uint32_t> id;
    nb::object parameter;
  };

  template <class Action>
  void BeforeDdpWrites(Action action) {
    queue_callback_(
        nb::cpp_function([this, action, alive = nb::find(this)] { Guarded(fail_, action); }));
  }

  void AfterBackward() {
    // Autograd has made the caller's stream wait for the others, and DDP will write on it.
    if (const uintptr_t stream = rank_.CurrentStream(); std::exchange(stream_, stream) != stream) {
      in_use_ = held_;  // Or their own stream could reuse their memory too soon.
    }
    Flush();
  }

  void ReadAll(bool untouched) {
    stream_ = rank_.CurrentStream();
    for (const auto& [id, parameter] : arrived_) {
      const nb::object gradient = autograd_.GradOf(parameter);
      if (!id || gradient.is_none()) continue;
      if (untouched) {
        ids_.push_back(*id);
        held_.append(gradient);
      } else {
        rank_.Skip(*id, "it was changed before the backward pass ended");
      }
    }
    Flush();
  }

  const nb::object rank_object_;
  TensorRank& rank_;
  const nb::object loss_scale_, fail_;
  const Autograd autograd_;
  const nb::object queue_callback_, version_, hooks_of_;
  size_t bucket_bytes_ = kDefaultBucketBytes;
  bool one_hook_will_do_;
  bool early_ = false;
  std::vector<Arrival> arrived_;  // In the latest pass that had a hook on every parameter.
  int64_t task_ = -1;             // That pass.
  std::vector<uint32_t> ids_;
  nb::list held_, in_use_;
  size_t bytes_ = 0;
  uintptr_t stream_ = 0;  // On which the held gradients were made.
};

}  // namespace

void BindOwnGradients(nb::module_& module) {
  using nb::literals::operator""_a;
  nb::class_<BucketedGradients>(module, "BucketedGradients")
      .def(nb::init<nb::object, nb::handle, nb::object, nb::object, nb::handle>())
      .def_rw("hooks", &BucketedGradients::hooks)
      .def("begin_step", &BucketedGradients::BeginStep)
      .def("after_gradient", &BucketedGradients::AfterGradient, "id"_a.none(), "parameter"_a)
      .def("after_last_gradient", &BucketedGradients::AfterLastGradient)
      .def("flush", &BucketedGradients::Flush);
}

}  // namespace gradwatch::python
