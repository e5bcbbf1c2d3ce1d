#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <optional>
#include <vector>

#include "kernels/task.h"

namespace gradwatch::python {

// Finds where a torch.Tensor's elements lie by asking it in Python, so that nothing links libtorch
// and one build serves every PyTorch. Needs the GIL.
class TensorReader {
 public:
  // What to do with a tensor on another device. Copying it waits for that device.
  enum class Elsewhere { kCopy, kSkip };

  // `device` is a CUDA device's index, or -1 for the CPU.
  explicit TensorReader(int device);

  // Empty if the tensor has no floating-point elements that can be read. A sparse tensor, a
  // subclass and the like go through gradwatch._tensors.plain; what that makes is added to
  // `temporaries`, which must live until the work is enqueued.
  std::optional<Reading> Read(nanobind::handle tensor, Elsewhere elsewhere,
                              std::vector<nanobind::object>& temporaries) const;

  // `scale` is None, a number, or a float32 tensor of one element on the device.
  Scale ReadScale(nanobind::handle scale) const;

 private:
  std::optional<TensorView> ViewOfPlain(nanobind::handle tensor) const;

  const int device_;
  nanobind::object tensor_type_;
  nanobind::object parameter_type_;
  nanobind::object plain_;
  std::array<nanobind::object, 6> dtypes_;  // By DType.
  // Interned names.
  nanobind::object data_ptr_, dtype_, get_device_, is_contiguous_, is_neg_, numel_, storage_offset_;
};

}  // namespace gradwatch::python
