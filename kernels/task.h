#pragma once

#include <cfloat>
#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/summary.h"
#include "kernels/tensor_view.h"

namespace gradwatch {

// The loss scale that a tensor still carries: `host`, times the float at `device` if there is one.
// That float lies beside the tensor and is read in stream order, so the host never waits for it.
struct Scale {
  const float* device = nullptr;
  double host = 1;

  GW_HOST_DEVICE double Read() const { return device == nullptr ? host : host * *device; }

  // A scale that has collapsed to zero, or is not a number, cannot be divided out.
  GW_HOST_DEVICE double Divisor() const {
    const double scale = Read();
    return scale > 0 && scale <= DBL_MAX ? scale : 1;
  }

  bool operator==(const Scale&) const = default;
};

// One tensor to summarize.
struct Reading {
  TensorView view;
  Scale scale;
  DType narrow = DType::kFloat16;  // The format that `underflow` is counted for.
  // For the values of a sparse tensor: how many elements are zero without being stored. Indices
  // are then unknown.
  int64_t unstored_zeros = 0;
  // Lets the kernels follow MemoryOrder, which is several times faster for a permuted tensor.
  // Indices and the fingerprint stay row-major, but of elements that tie, the first in memory wins.
  bool any_order = false;

  // From the Summary of the stored elements as they are, to that of the tensor.
  GW_HOST_DEVICE Summary Finish(Summary summary, double divisor) const {
    if (unstored_zeros > 0) {
      Summary zeros;
      zeros.count = zeros.zeros = zeros.near_zero = unstored_zeros;
      summary = Merge(summary, zeros);
      summary.abs_argmin = summary.abs_argmax = summary.first_nonfinite = kNoIndex;
    }
    return divisor == 1 ? summary : Unscale(summary, divisor);
  }

  bool operator==(const Reading&) const = default;
};

// What an observation means to the vote.
struct Role {
  enum Use : uint8_t {
    kNone,
    kGradient,    // Enters the flag and the norm.
    kLoss,        // Enters the loss; an origin when not finite.
    kSuspect,     // An origin when not finite.
    kActivation,  // An origin when NaN; it may hold infinities by design.
  };

  // For a gradient, one over the number of ranks that hold a copy. Otherwise the rank, plus one.
  double weight = 0;
  uint32_t check_weight = 0;  // Sums to zero, modulo 2^32, over those ranks.
  Use use = kNone;
  bool data_parallel = false;  // Whether the copies are data-parallel ones.

  bool operator==(const Role&) const = default;
};

// A step is an array of rows, one for each observation, in the order in which they were asked for.
// No two observations share a row, so streams never race, and the host does the merging.
struct Row {
  Summary summary;
  Role role;
  // Counts, from 1, the transient observations in the order in which a device with graphs ran them.
  // It is 0 in a replay row that no graph wrote.
  uint64_t turn = 0;
};

struct Task {
  Reading reading;
  Role role;
  uint32_t row = 0;
  bool replaces = false;  // In a replay row: whether it replaces an earlier replay, or follows it.

  bool operator==(const Task&) const = default;
};

}  // namespace gradwatch
