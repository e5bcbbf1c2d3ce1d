#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace gradwatch {

inline constexpr size_t kMaxNameBytes = 512;

// Makes a user's name safe for metrics, JSON and terminals: bytes that are not UTF-8, and control
// characters, are written as \xNN. Applying it twice changes nothing more.
std::string Printable(std::string_view text);

// Fits a name into kMaxNameBytes. A longer one keeps its start and gains a hash of the whole, so
// different names stay different.
std::string Shortened(std::string_view name);

// One word of a shell's command line. `text` is printable.
std::string ShellWord(const std::string& text);

// An environment variable, or empty.
std::string Variable(const char* name);

// Whose job this is: GRADWATCH_OWNER, or else the user's name, or else the user's number.
std::string OwnerName();

// A job whose owner is not named is taken to be this user's.
inline std::string OwnerOrOwn(const std::string& owner) {
  return owner.empty() ? OwnerName() : owner;
}

// A hash that is the same in every process and release (FNV-1a).
uint64_t StableHash(std::string_view text);

}  // namespace gradwatch
