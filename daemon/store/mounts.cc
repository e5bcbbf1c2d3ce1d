#include "daemon/store/mounts.h"

#include <mntent.h>

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <vector>

namespace gradwatch::daemon {
namespace {

bool IsNetworked(std::string_view type) {
  constexpr std::string_view kNetworked[] = {"afs",   "beegfs", "ceph", "cifs",  "gfs2",
                                             "gpfs",  "lustre", "nfs",  "nfs4",  "ocfs2",
                                             "panfs", "pvfs2",  "smb3", "wekafs"};
  // Most of FUSE is remote: sshfs, s3fs, gcsfuse, GlusterFS, JuiceFS. Containers' roots are not.
  const bool fuse = type == "fuse" || type.starts_with("fuse.");
  return (fuse && !type.ends_with("overlayfs")) ||
         std::count(std::begin(kNetworked), std::end(kNetworked), type) > 0;
}

}  // namespace

std::optional<std::string> NetworkFileSystemOf(const std::string& path, const char* mount_table) {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  std::FILE* mounts = setmntent(mount_table, "re");
  if (mounts == nullptr) return std::nullopt;
  std::string type;
  size_t longest = 0;
  std::vector<char> buffer(1 << 16);
  for (mntent entry{}; getmntent_r(mounts, &entry, buffer.data(), buffer.size()) != nullptr;) {
    const fs::path point = entry.mnt_dir;
    const bool holds =
        std::mismatch(point.begin(), point.end(), real.begin(), real.end()).first == point.end();
    // Of two mounts on the same point, the later covers the earlier.
    if (holds && point.native().size() >= longest) {
      longest = point.native().size();
      type = entry.mnt_type;
    }
  }
  endmntent(mounts);
  return IsNetworked(type) ? std::optional(type) : std::nullopt;
}

}  // namespace gradwatch::daemon
