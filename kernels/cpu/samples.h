#pragma once

#include "kernels/samples.h"

namespace gradwatch::cpu {

// Fills RowsOfSamples rows, for a tensor in host memory.
void MeasureSamples(const Reading& reading, const Samples& samples, Row* rows);

}  // namespace gradwatch::cpu
