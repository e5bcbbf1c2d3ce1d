#include "daemon/cli/processes.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace gradwatch::daemon {
namespace {

bool MaskHas(pid_t pid, std::string_view mask, int signal) {
  constexpr int kHexadecimal = 16;
  std::ifstream status(absl::StrCat("/proc/", pid, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (!line.starts_with(mask)) continue;
    return (std::strtoull(line.c_str() + mask.size(), nullptr, kHexadecimal) >> (signal - 1) & 1) !=
           0;
  }
  return false;
}

}  // namespace

Processes::Processes() {
  constexpr size_t kState = 0;  // Of the fields after the name.
  constexpr size_t kParent = 1;
  constexpr size_t kStartTime = 19;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    pid_t pid = 0;
    std::string line;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &pid) ||
        !std::getline(std::ifstream(entry.path() / "stat"), line)) {
      continue;
    }
    const std::vector<std::string> fields =
        absl::StrSplit(line.substr(line.rfind(')') + 1), ' ', absl::SkipEmpty());
    if (pid_t parent = 0;
        fields.size() > kStartTime && absl::SimpleAtoi(fields[kParent], &parent)) {
      all_[pid] = {parent, fields[kStartTime], fields[kState] == "Z"};
    }
  }
}

std::set<pid_t> Processes::ChildrenOf(pid_t parent) const {
  std::set<pid_t> children;
  for (const auto& [pid, process] : all_) {
    if (process.parent == parent) children.insert(pid);
  }
  return children;
}

std::set<pid_t> Processes::Under(const std::set<pid_t>& roots) const {
  std::set<pid_t> found;
  for (size_t known = SIZE_MAX; known != found.size();) {
    known = found.size();
    for (const auto& [pid, process] : all_) {
      if (roots.contains(pid) || found.contains(process.parent)) found.insert(pid);
    }
  }
  return found;
}

bool Processes::Catches(pid_t pid, int signal) { return MaskHas(pid, "SigCgt:", signal); }

bool Processes::HasPending(pid_t pid, int signal) { return MaskHas(pid, "ShdPnd:", signal); }

}  // namespace gradwatch::daemon
