#include "shim/python/tensor_reader.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>

#include "shim/python/calls.h"

namespace gradwatch::python {
namespace {

nb::object Call(nb::handle object, nb::handle method) { return object.attr(method)(); }

std::optional<DType> TypeOf(const dlpack::Tensor& tensor) {
  if (tensor.code == dlpack::kBFloat) return DType::kBFloat16;
  if (tensor.code == dlpack::kFloat8E4M3) return DType::kFloat8E4M3;
  if (tensor.code == dlpack::kFloat8E5M2) return DType::kFloat8E5M2;
  if (tensor.code != dlpack::kFloat) return std::nullopt;
  return tensor.bits == 32   ? DType::kFloat32
         : tensor.bits == 16 ? DType::kFloat16
                             : DType::kFloat64;
}

}  // namespace

TensorReader::TensorReader(int device, nb::object plain, nb::handle exchange)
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
  if (PyCapsule_IsValid(exchange.ptr(), dlpack::kCapsuleName) != 0) {
    const auto* table = static_cast<const dlpack::Exchange*>(
        PyCapsule_GetPointer(exchange.ptr(), dlpack::kCapsuleName));
    if (table->major == dlpack::kMajorVersion && table->describe != nullptr) exchange_ = table;
  }
}

std::optional<TensorReader::Found> TensorReader::Read(nb::handle tensor,
                                                      std::vector<nb::object>& temporaries) const {
  if (std::optional<Found> found = ReadPlain(tensor)) return found;
  const nb::object made = plain_(tensor);
  if (made.is_none()) return std::nullopt;
  std::optional<Found> found = ReadPlain(temporaries.emplace_back(made[0]));
  if (!found) return std::nullopt;
  found->reading.unstored_zeros = nb::cast<int64_t>(made[1]);
  found->leading = 0;
  return found;
}

std::optional<TensorReader::Found> TensorReader::ReadPlain(nb::handle tensor) const {
  if (!tensor.type().is(tensor_type_) && !tensor.type().is(parameter_type_)) return std::nullopt;
  if (exchange_ == nullptr) return Ask(tensor);
  dlpack::Tensor described{};
  if (exchange_->describe(tensor.ptr(), &described) != 0) {
    PyErr_Clear();
    return Ask(tensor);
  }
  const bool known =
      described.device_type == dlpack::kCpu || described.device_type == dlpack::kCuda;
  return known && described.strides != nullptr ? Describe(tensor, described) : Ask(tensor);
}

std::optional<TensorReader::Found> TensorReader::Describe(nb::handle tensor,
                                                          const dlpack::Tensor& described) const {
  const std::optional<DType> dtype = TypeOf(described);
  const int device = described.device_type == dlpack::kCpu ? -1 : described.device;
  const uintptr_t address = reinterpret_cast<uintptr_t>(described.data) + described.byte_offset;
  if (!dtype || (device != device_ && device >= 0)) return std::nullopt;
  const auto view = TensorView::Strided(Pointer<const void>(address), *dtype,
                                        std::span(described.sizes, described.dims),
                                        std::span(described.strides, described.dims));
  if (!view || view->count == 0) return Ask(tensor);
  // A tensor whose storage has been freed is an offset from a null pointer, and so is no larger
  // than a storage can be. Linux maps memory far above that, but for a program's own heap.
  constexpr uintptr_t kLargestStorage = uintptr_t{1} << 40;
  const bool freed =
      address < kLargestStorage &&
      (address == 0 ||
       address == nb::cast<uintptr_t>(Call(tensor, storage_offset_)) * SizeOf(*dtype));
  if (freed || IsTrue(Call(tensor, is_neg_))) return std::nullopt;
  Found found{{*view}, device != device_};
  if (IsPlain(tensor)) found.SetShape(std::span(described.sizes, described.dims));
  return found;
}

std::optional<TensorReader::Found> TensorReader::Ask(nb::handle tensor) const {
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
    Found found{{*view}, device != device_};
    if (std::vector<int64_t> sizes;
        IsPlain(tensor) && nb::try_cast(nb::getattr(tensor, shape_), sizes)) {
      found.SetShape(sizes);
    }
    return found;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return std::nullopt;  // It has no storage or no strides: it is sparse, nested or batched.
  }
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
