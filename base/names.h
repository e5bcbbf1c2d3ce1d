// Matching the names that a user types against those that exist.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace gradwatch {

bool MatchesGlob(const std::string& glob, const std::string& name);

// Whether the name matches the glob, or lies under a name that matches: "blocks.1.bias" is under
// "blocks.1".
inline bool IsUnder(const std::string& name, const std::string& glob) {
  return MatchesGlob(glob, name) || MatchesGlob(glob + ".*", name);
}

// "no job matches 'lama'; near names: llama-7b".
std::string NoSuch(std::string_view what, std::string_view name,
                   const std::set<std::string_view>& known);

}  // namespace gradwatch
