#pragma once

#include <span>
#include <vector>

#include "kernels/update.h"

namespace gradwatch::cpu {

// One row for each reading. The result does not depend on the number of threads.
std::vector<Row> MeasureUpdates(std::span<const UpdateReading> readings, int threads = 1);

}  // namespace gradwatch::cpu
