#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwatch {

// Where a daemon listens: a Unix socket, or else a host and a port.
struct Address {
  std::string path;
  std::string host;
  int port = 0;
  std::string tls;  // The folder of TlsFiles, for mutual TLS over TCP.

  // Takes "unix:PATH" or "HOST:PORT", with brackets around an IPv6 host.
  static absl::StatusOr<Address> Parse(std::string_view text);

  // `text`, else GRADWATCH_ADDRESS, else a socket in PrivateFolder(). TCP takes GRADWATCH_TLS.
  static absl::StatusOr<Address> OfDaemon(std::optional<std::string_view> text);

  bool is_unix() const { return !path.empty(); }
  bool is_loopback() const;
  std::string ToString() const;

  // The same in gRPC's syntax, which is a URI.
  std::string Target() const;

  // Fails if the path lies in PrivateFolder() and another user could have put it there.
  absl::Status CheckPrivate() const;
};

// Not under XDG_RUNTIME_DIR, which batch jobs lack and logins lose at logout.
std::string PrivateFolder();

}  // namespace gradwatch
