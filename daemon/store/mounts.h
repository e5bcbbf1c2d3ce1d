#pragma once

#include <optional>
#include <string>

namespace gradwatch::daemon {

// The type of the network file system that `path` is on, or would be made on, such as "nfs4".
// SQLite's log needs memory and locks that all its users share, which several hosts do not have.
std::optional<std::string> NetworkFileSystemOf(const std::string& path,
                                               const char* mount_table = "/proc/self/mounts");

}  // namespace gradwatch::daemon
