// As much of DLPack's C exchange interface, major version 1, as it takes to ask where a tensor
// lies.
#pragma once

#include <cstdint>

namespace gradwatch::python::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr char kCapsuleName[] = "dlpack_exchange_api";

enum DeviceType : int32_t { kCpu = 1, kCuda = 2 };
enum TypeCode : uint8_t { kFloat = 2, kBFloat = 4, kFloat8E4M3 = 10, kFloat8E5M2 = 12 };

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device;
  int32_t dims;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* sizes;
  int64_t* strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major;
  uint32_t minor;
  const void* unused[4];
  // Returns 0, or sets a Python exception. It may be null.
  int (*describe)(void* object, Tensor* tensor);
};

}  // namespace gradwatch::python::dlpack
