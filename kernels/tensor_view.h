#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "kernels/host_device.h"

namespace gradwatch {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kFloat64, kFloat8E4M3, kFloat8E5M2 };

GW_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
      return 8;
    case DType::kFloat32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    default:
      return 1;
  }
}

// Where a tensor's elements lie, on any device. It owns nothing. Dimensions that memory does not
// tell apart are joined, so a contiguous tensor has one, of stride 1.
struct TensorView {
  static constexpr int kMaxDims = 8;

  const void* data = nullptr;
  int64_t count = 0;
  DType dtype = DType::kFloat32;
  int dims = 1;
  int64_t sizes[kMaxDims] = {};
  int64_t strides[kMaxDims] = {1};  // In elements; may be zero or negative.

  static TensorView Contiguous(const void* data, DType dtype, int64_t count) {
    return {.data = data, .count = count, .dtype = dtype, .sizes = {count}};
  }

  // Empty when more than kMaxDims dimensions are left after joining.
  static std::optional<TensorView> Strided(const void* data, DType dtype,
                                           std::span<const int64_t> sizes,
                                           std::span<const int64_t> strides) {
    int64_t count = 1;
    for (const int64_t size : sizes) count *= size;
    if (count <= 1) return Contiguous(data, dtype, count);
    TensorView view{.data = data, .count = count, .dtype = dtype, .dims = 0};
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (sizes[i] == 1) continue;
      if (view.dims > 0 && view.strides[view.dims - 1] == sizes[i] * strides[i]) {
        view.sizes[view.dims - 1] *= sizes[i];
      } else if (view.dims == kMaxDims) {
        return std::nullopt;
      } else {
        view.sizes[view.dims++] = sizes[i];
      }
      view.strides[view.dims - 1] = strides[i];
    }
    return view;
  }

  GW_HOST_DEVICE bool contiguous() const { return dims == 1 && strides[0] == 1; }

  // How many elements past `data` the element with this row-major index lies.
  GW_HOST_DEVICE int64_t OffsetOf(int64_t index) const {
    int64_t offset = 0;
    for (int dim = dims - 1; dim > 0; --dim) {
      // A GPU divides 32 bits several times faster than 64.
      const int64_t outer = count <= UINT32_MAX
                                ? static_cast<uint32_t>(index) / static_cast<uint32_t>(sizes[dim])
                                : index / sizes[dim];
      offset += (index - outer * sizes[dim]) * strides[dim];
      index = outer;
    }
    return offset + index * strides[0];
  }

  bool operator==(const TensorView&) const = default;
};

}  // namespace gradwatch
