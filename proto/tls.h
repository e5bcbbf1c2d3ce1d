#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace gradwatch {

// A folder of PEM files, named as in a Kubernetes TLS secret.
struct TlsFiles {
  static constexpr char kCertificate[] = "/tls.crt";
  static constexpr char kKey[] = "/tls.key";
  static constexpr char kAuthority[] = "/ca.crt";

  std::string certificate;
  std::string key;
  std::string authority;  // Which has signed the other side's certificate.

  static absl::StatusOr<TlsFiles> Read(const std::string& folder);
};

// A key, a certificate or a token: not empty, and 1 MiB at most. An error names the file.
absl::StatusOr<std::string> ReadSecret(const std::string& path);

}  // namespace gradwatch
