#pragma once

#include <algorithm>
#include <string_view>

namespace gradwatch::daemon {

// The layer that a parameter belongs to: its name up to the first number, or else its module.
// "blocks.11.attn.weight" is in "blocks.11", and "model.norm.weight" in "model.norm".
inline std::string_view LayerOf(std::string_view name) {
  for (size_t start = 0, dot = 0; (dot = name.find('.', start)) != std::string_view::npos;
       start = dot + 1) {
    const std::string_view part = name.substr(start, dot - start);
    if (!part.empty() &&
        std::all_of(part.begin(), part.end(), [](char c) { return c >= '0' && c <= '9'; })) {
      return name.substr(0, dot);
    }
  }
  return name.substr(0, name.rfind('.'));
}

}  // namespace gradwatch::daemon
