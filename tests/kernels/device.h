// What the table of kernel tests runs on. Each test binary links one definition of these.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/samples.h"
#include "kernels/task.h"
#include "kernels/update.h"

namespace gradwatch::testing {

struct Device {
  std::string name;
  std::function<std::vector<Summary>(std::span<const Reading>)> summarize;
  std::function<std::vector<Row>(std::span<const UpdateReading>)> measure_updates;
  // The tensor's own row, and those of its samples.
  std::function<std::vector<Row>(const Reading&, const Samples&)> measure_samples;
  // An emulated device takes one in this many of the cases of a sweep.
  int thinning = 1;
};

std::vector<Device> Devices();

// Zeroed host memory. Large blocks cost only what is written.
std::shared_ptr<std::byte> Allocate(size_t bytes);

}  // namespace gradwatch::testing
