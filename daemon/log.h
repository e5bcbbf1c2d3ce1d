#pragma once

#include <cstdio>
#include <string_view>

#include "proto/text.h"

namespace gradwatch::daemon {

inline void Log(std::string_view message) {
  std::fprintf(stderr, "gradwatch: %s\n", Printable(message).c_str());
}

}  // namespace gradwatch::daemon
