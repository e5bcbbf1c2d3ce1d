#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "kernels/task.h"
#include "proto/records.h"
#include "shim/python/dlpack.h"

namespace gradwatch::python {

// Finds where a torch.Tensor's elements lie by asking it in Python, so that nothing links libtorch
// and one build serves every PyTorch. Needs the GIL.
class TensorReader {
 public:
  struct Found {
    Reading reading;
    bool offloaded = false;  // In host memory, though the device is a GPU.
    uint32_t leading = 0;    // The size of the first dimension of a plain tensor, or 0.
    uint32_t dims = 0;       // Of the same. With four or more it is taken for a batch of images,
    int64_t features = 0;    // and this is its second size. Otherwise it is the last.

    void SetShape(std::span<const int64_t> sizes) {
      if (sizes.empty() || sizes.front() > UINT32_MAX) return;
      leading = sizes.front();
      dims = sizes.size();
      features = dims == 1 ? 1 : dims >= 4 ? sizes[1] : sizes.back();
    }
  };

  // `device` is a CUDA device's index, or -1 for the CPU. `plain` takes a sparse tensor, a subclass
  // or the like, and gives None, or a plain tensor and the number of zeros that it leaves out.
  // `exchange` is DLPack's capsule, with which one call does the work of seven, or None.
  TensorReader(int device, nanobind::object plain, nanobind::handle exchange = nanobind::none());

  // Empty if the tensor has no floating-point elements that can be read, on the device or on the
  // host. What `plain` makes is added to `temporaries`, which must live until the work is enqueued.
  std::optional<Found> Read(nanobind::handle tensor,
                            std::vector<nanobind::object>& temporaries) const;

  // `scale` is None, a number, or a tensor of one element. `offloaded` says whether the tensors
  // that carry the scale are in host memory. If they are, and the scale lies on a GPU, this waits
  // for the GPU.
  Scale ReadScale(nanobind::handle scale, bool offloaded = false) const;

  // Read, for a tensor that needs nothing of `plain`.
  std::optional<Found> ReadPlain(nanobind::handle tensor) const;

  bool IsPlain(nanobind::handle value) const { return value.type().is(tensor_type_); }
  bool IsTensor(nanobind::handle value) const {
    return IsPlain(value) || nanobind::isinstance(value, tensor_type_);
  }
  bool IsParameter(nanobind::handle value) const {
    return nanobind::isinstance(value, parameter_type_);
  }

 private:
  std::optional<Found> Ask(nanobind::handle tensor) const;
  std::optional<Found> Describe(nanobind::handle tensor, const dlpack::Tensor& described) const;

  const dlpack::Exchange* exchange_ = nullptr;
  const int device_;
  const nanobind::object plain_;
  nanobind::object tensor_type_;
  nanobind::object parameter_type_;
  std::array<nanobind::object, std::size(kDTypeNames)> dtypes_;  // By DType.
  // Interned names.
  nanobind::object data_ptr_, dtype_, get_device_, is_contiguous_, is_neg_, numel_, shape_,
      storage_offset_;
};

}  // namespace gradwatch::python
