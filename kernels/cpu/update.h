#pragma once

#include "kernels/update.h"

namespace gradwatch::cpu {

Row MeasureUpdate(const UpdateReading& reading);

}  // namespace gradwatch::cpu
