#include "shim/python/tensor_reader.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>

#include "shim/python/calls.h"

namespace gradwatch::python {
namespace {

namespace nb = nanobind;

nb::object Interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

nb::object Call(nb::handle object, nb::handle method) { return object.attr(method)(); }

}  // namespace

TensorReader::TensorReader(int device, nb::object plain)
    : device_(device),
      plain_(std::move(plain)),
      data_ptr_(Interned("data_ptr")),
      dtype_(Interned("dtype")),
      get_device_(Interned("get_device")),
      is_contiguous_(Interned("is_contiguous")),
      is_neg_(Interned("is_neg")),
      numel_(Interned("numel")),
      shape_(Interned("shape")),
      storage_offset_(Interned("storage_offset")) {
  const nb::module_ torch = nb::module_::import_("torch");
  tensor_type_ = torch.attr("Tensor");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  for (size_t i = 0; i < dtypes_.size(); ++i) {
    dtypes_[i] = torch.attr(std::string(kDTypeNames[i]).c_str());
  }
}

std::optional<TensorReader::Found> TensorReader::Read(nb::handle tensor,
                                                      std::vector<nb::object>& temporaries) const {
  if (std::optional<Found> found = ReadPlain(tensor)) return found;
  const nb::object made = plain_(tensor);
  if (made.is_none()) return std::nullopt;
  std::optional<Found> found = ReadPlain(temporaries.emplace_back(made[0]));
  if (found) found->reading.unstored_zeros = nb::cast<int64_t>(made[1]);
  return found;
}

std::optional<TensorReader::Found> TensorReader::ReadPlain(nb::handle tensor) const {
  if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return std::nullopt;
  const nb::object dtype_object = nb::getattr(tensor, dtype_);
  const auto* const known = std::find_if(dtypes_.begin(), dtypes_.end(),
                                         [&](const nb::object& o) { return o.is(dtype_object); });
  if (known == dtypes_.end()) return std::nullopt;
  const auto dtype = static_cast<DType>(known - dtypes_.begin());
  try {
    const auto address = nb::cast<int64_t>(Call(tensor, data_ptr_));
    const auto count = nb::cast<int64_t>(Call(tensor, numel_));
    if (count == 0) return Found{{TensorView::Contiguous(nullptr, dtype, 0)}};
    const int device = nb::cast<int>(Call(tensor, get_device_));
    // A meta tensor, or one whose storage has been freed, is an offset from a null pointer.
    if (address == nb::cast<int64_t>(Call(tensor, storage_offset_)) * SizeOf(dtype) ||
        address == 0 || (device != device_ && device >= 0) || Call(tensor, is_neg_).is(Py_True)) {
      return std::nullopt;
    }
    const auto* data = Pointer<const void>(address);
    const std::optional<TensorView> view =
        Call(tensor, is_contiguous_).is(Py_True)
            ? TensorView::Contiguous(data, dtype, count)
            : TensorView::Strided(data, dtype, nb::cast<std::vector<int64_t>>(tensor.attr("shape")),
                                  nb::cast<std::vector<int64_t>>(tensor.attr("stride")()));
    if (!view) return std::nullopt;
    return Found{{*view}, device != device_};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return std::nullopt;  // It has no storage or no strides: it is sparse, nested or batched.
  }
}

uint32_t TensorReader::LeadingSize(nb::handle tensor) const {
  if (!tensor.type().is(tensor_type_)) return 0;
  const nb::object shape = nb::getattr(tensor, shape_, nb::none());  // A nested tensor has none.
  uint32_t size = 0;
  return !shape.is_none() && nb::len(shape) > 0 && nb::try_cast(shape[0], size) ? size : 0;
}

Scale TensorReader::ReadScale(nb::handle scale, bool offloaded) const {
  if (scale.is_none()) return {};
  const std::optional<Found> found = ReadPlain(scale);
  if (found && !found->offloaded && !offloaded) {
    const TensorView& view = found->reading.view;
    if (view.dtype == DType::kFloat32 && view.count == 1) {
      return {.device = static_cast<const float*>(view.data)};
    }
  }
  return {.host = nb::cast<double>(scale)};
}

}  // namespace gradwatch::python
