// A stand-in accelerator for PyTorch: its memory is the host's, its kernels are the CPU's.
// It has what a CPU lacks: a device of its own, mixed-device errors, autograd's device thread,
// a count of peak memory, and a callback wherever CUDA would make the host wait.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <malloc.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <set>

namespace {
using at::Tensor;
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
void (*on_wait)(const char*) = nullptr;
thread_local int inside = 0;
void Wait(const char* why) {
  if (on_wait && !inside) on_wait(why);
}

std::atomic<long> used, peak;
void Free(void* p) {
  if (p) used -= static_cast<long>(malloc_usable_size(p));
  free(p);
}
struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* p = n ? aligned_alloc(512, (n + 511) / 512 * 512) : nullptr;
    if (p) memset(p, 0xff, n);  // NaN, as a block from a cache may hold.
    if (p && (used += malloc_usable_size(p)) > peak) peak = used.load();
    return {p, p, &Free, kDevice};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(to, from, n); }
} memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream getNewStream(c10::Device d, int) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const override { return s; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex,
              const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeStream(const c10::Stream&) const override { Wait("synchronize"); }
  void synchronizeDevice(const c10::DeviceIndex) const override { Wait("synchronize"); }
  void synchronizeEvent(void*) const override { Wait("synchronize"); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

void Grow(const c10::Storage& s, size_t n) {
  c10::DataPtr fresh = memory.allocate(n);
  if (s.data() && n) memcpy(fresh.get(), s.data(), std::min(n, s.nbytes()));
  s.set_data_ptr_noswap(std::move(fresh));
  s.set_nbytes(n);
}
struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
  void resizePrivateUse1Bytes(const c10::Storage& s, size_t n) const override { Grow(s, n); }
};
const bool ready =
    (c10::SetAllocator(kType, &memory), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
using Dtype = std::optional<at::ScalarType>;
Tensor Empty(c10::IntArrayRef size, Dtype t, std::optional<at::Layout>, std::optional<at::Device>,
             std::optional<bool>, std::optional<at::MemoryFormat> f) {
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(t), f);
}
Tensor EmptyStrided(c10::IntArrayRef size, c10::IntArrayRef stride, Dtype t,
                    std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys, c10::dtype_or_default(t));
}
Tensor OnHost(const Tensor& t) {
  return t.is_cpu()
             ? t
             : at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(at::kCPU));
}
const Tensor& Resize(const Tensor& t, c10::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (t.sizes() == size) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t need = (t.numel() + t.storage_offset()) * t.itemsize();
  if (need > t.storage().nbytes()) Grow(t.storage(), need);
  return t;
}
Tensor Copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.numel() == 0) return to;
  if (from.is_cpu() != to.is_cpu() && !non_blocking)
    Wait(to.is_cpu() ? "copy to host" : "copy to device");
  at::AutoDispatchBelowADInplaceOrView below;
  OnHost(to).copy_(OnHost(from));
  return to;
}
Tensor CopyAndResize(const Tensor& from, const Tensor& to) {
  if (to.is_cpu())
    to.resize_(from.sizes());
  else
    Resize(to, from.sizes(), {});
  return Copy(from, to, true);
}
at::Scalar Item(const Tensor& t) {
  Wait("item");
  return OnHost(t).item();
}
Tensor& SetStorage(Tensor& t, c10::Storage s, int64_t offset, c10::IntArrayRef size,
                   c10::IntArrayRef stride) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(s));
  if (stride.data())
    t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  else {
    t.unsafeGetTensorImpl()->set_storage_offset(offset);
    t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  return t;
}
Tensor AsStrided(const Tensor& t, c10::IntArrayRef size, c10::IntArrayRef stride,
                 std::optional<int64_t> o) {
  return at::native::as_strided_tensorimpl(t, size, stride, o);
}
Tensor View(const Tensor& t, c10::IntArrayRef size) { return at::native::view(t, size); }
Tensor Alias(const Tensor& t, c10::IntArrayRef size, c10::IntArrayRef stride) {
  return at::native::_reshape_alias(t, size, stride);
}
Tensor Unfold(const Tensor& t, int64_t d, int64_t n, int64_t s) {
  return at::native::unfold(t, d, n, s);
}

void Fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> waits = {
      "aten::nonzero",          "aten::masked_select", "aten::equal",
      "aten::_unique2",         "aten::unique_dim",    "aten::bincount",
      "aten::repeat_interleave"};
  const std::string& name = op.schema().name();
  if (waits.count(name)) Wait(name.c_str());
  if (!inside && name.find("index") == std::string::npos)
    for (const auto& v : torch::jit::last(*stack, op.schema().arguments().size()))
      TORCH_CHECK(!(v.isTensor() && v.toTensor().defined() && v.toTensor().is_cpu() &&
                    v.toTensor().dim() > 0),
                  "Expected all tensors to be on the same device, in ", name);
  struct Scope {
    Scope() { ++inside; }
    ~Scope() { --inside; }
  } scope;
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", Empty);
  m.impl("empty_strided", EmptyStrided);
  m.impl("resize_", Resize);
  m.impl("_copy_from", Copy);
  m.impl("_copy_from_and_resize", CopyAndResize);
  m.impl("_local_scalar_dense", Item);
  m.impl("set_.source_Storage_storage_offset", SetStorage);
  m.impl("as_strided", AsStrided);
  m.impl("view", View);
  m.impl("_reshape_alias", Alias);
  m.impl("unfold", Unfold);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&Fallback>());
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
}  // namespace
extern "C" void stand_in_on_wait(void (*f)(const char*)) { on_wait = f; }
extern "C" long stand_in_take_peak() { return peak.exchange(used); }
