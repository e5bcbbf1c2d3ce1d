#pragma once

#include <sys/types.h>

#include <optional>

namespace gradwatch::daemon {

// The user whose process has connected from `peer_port` to `own_port`, both on this machine's
// loopback. Empty if the kernel lists no such connection, or several users have one.
std::optional<uid_t> UserOfLocalPeer(int peer_port, int own_port);

}  // namespace gradwatch::daemon
