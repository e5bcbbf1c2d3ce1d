#pragma once

#include <cerrno>
#include <cstdio>
#include <functional>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "base/log.h"

namespace gradwatch::daemon {

// Calls `write` with the file at `path`, or with standard output if that is empty, and checks that
// all of it arrived.
inline absl::Status WithOutput(const std::string& path,
                               const std::function<void(std::FILE*)>& write) {
  std::FILE* file = path.empty() ? stdout : std::fopen(path.c_str(), "we");
  bool written = file != nullptr;
  if (written) {
    write(file);
    written = std::fflush(file) == 0 && std::ferror(file) == 0;
    if (file != stdout) written &= std::fclose(file) == 0;
  }
  if (written) return absl::OkStatus();
  return absl::UnavailableError("cannot write " + (path.empty() ? "the output" : path) + ": " +
                                std::generic_category().message(errno));
}

inline absl::Status WritePage(const std::string& page, const std::string& path) {
  absl::Status status =
      WithOutput(path, [&](std::FILE* file) { std::fwrite(page.data(), 1, page.size(), file); });
  if (status.ok() && !path.empty()) Log("the report is in " + path);
  return status;
}

}  // namespace gradwatch::daemon
