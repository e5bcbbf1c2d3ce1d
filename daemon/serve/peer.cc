#include "daemon/serve/peer.h"

#include <fstream>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace gradwatch::daemon {

std::optional<uid_t> UserOfLocalPeer(int peer_port, int own_port) {
  enum Column { kLocal = 1, kRemote = 2, kUser = 7, kInode = 9 };
  const std::string peer = absl::StrFormat(":%04X", peer_port);
  const std::string own = absl::StrFormat(":%04X", own_port);
  std::set<uid_t> users;
  for (const char* table : {"/proc/self/net/tcp", "/proc/self/net/tcp6"}) {
    std::ifstream file(table);
    for (std::string line; std::getline(file, line);) {
      if (line.find(peer) == std::string::npos) continue;
      const std::vector<std::string> cells = absl::StrSplit(line, ' ', absl::SkipEmpty());
      // A socket that its process has closed has no inode, and is listed as root's.
      if (uid_t user = 0; cells.size() > kInode && cells[kLocal].ends_with(peer) &&
                          cells[kRemote].ends_with(own) && cells[kInode] != "0" &&
                          absl::SimpleAtoi(cells[kUser], &user)) {
        users.insert(user);
      }
    }
  }
  return users.size() == 1 ? std::optional(*users.begin()) : std::nullopt;
}

}  // namespace gradwatch::daemon
