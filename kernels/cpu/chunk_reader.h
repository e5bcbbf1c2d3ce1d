#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "kernels/cpu/scan.h"
#include "kernels/format.h"
#include "kernels/tensor_view.h"

namespace gradwatch::cpu {

// Presents a chunk of any view as adjacent elements, by copying it where they are not. One thread
// uses it, and what it returns lasts until its next call.
class ChunkReader {
 public:
  const void* Read(const TensorView& view, int64_t start, int64_t count) {
    if (view.contiguous()) return static_cast<const char*>(view.data) + start * SizeOf(view.dtype);
    if (!buffer_) buffer_ = std::make_unique_for_overwrite<unsigned char[]>(kChunkBytes);
    WithFormat(view.dtype, [&]<class F>(F) {
      Gather(view, start, count, reinterpret_cast<typename F::Stored*>(buffer_.get()));
    });
    return buffer_.get();
  }

 private:
  template <class T>
  static void Gather(const TensorView& view, int64_t start, int64_t count, T* out) {
    const int inner = view.dims - 1;
    const int64_t stride = view.strides[inner];
    int64_t position[TensorView::kMaxDims] = {};
    int64_t rest = start;
    for (int dim = inner; dim >= 0; rest /= view.sizes[dim--])
      position[dim] = rest % view.sizes[dim];

    for (int64_t offset = view.OffsetOf(start); count > 0;) {
      const T* in = static_cast<const T*>(view.data) + offset;
      const int64_t run = std::min(count, view.sizes[inner] - position[inner]);
      if (stride == 1) {
        std::copy_n(in, run, out);
      } else {
        for (int64_t i = 0; i < run; ++i) out[i] = in[i * stride];
      }
      out += run;
      count -= run;
      position[inner] += run;
      offset += run * stride;
      for (int dim = inner; dim > 0 && position[dim] == view.sizes[dim]; --dim) {
        offset += view.strides[dim - 1] - view.sizes[dim] * view.strides[dim];
        position[dim] = 0;
        ++position[dim - 1];
      }
    }
  }

  std::unique_ptr<unsigned char[]> buffer_;
};

}  // namespace gradwatch::cpu
