// The very files that nvcc compiles.
#include "tests/kernels/cuda/emulation.h"

#include "kernels/cuda/histogram.cu"
#include "kernels/cuda/step.cu"
#include "kernels/cuda/summarize.cu"
#include "kernels/cuda/update.cu"
