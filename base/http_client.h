#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwatch {

// Percent-encodes a part of a URL.
std::string UrlEncoded(const std::string& text);

// Requests to one http or https URL. It follows no redirect. SSL_CERT_FILE names other authorities
// than the system's. One thread at a time makes requests.
//
// A failure is Unavailable if trying again may help, and NotFound for the status 404.
class HttpClient {
 public:
  static constexpr size_t kMaxResponseBytes = size_t{1} << 30;

  // The environment's proxies are https_proxy, http_proxy, all_proxy and no_proxy. A request to
  // loopback never uses a proxy.
  enum class Proxy : uint8_t { kNone, kFromEnvironment };

  struct Url {
    std::string host;  // In lower case.
    std::string path;
    std::string query;
  };

  struct Request {
    const char* method = "GET";
    std::string path;  // Appended to the URL's own path.
    std::string_view body;
    std::vector<std::string> headers;
    std::string aws_scope;  // With a login, the request is signed for this, as "eu-west-1:s3".
    std::optional<std::pair<std::string, std::string>> login;  // A key and its secret.
    std::string authorities;  // A file to trust in place of the system's.
    // What an error's message may quote of the answer. By default, its first line.
    std::string (*quote)(const std::string& answer) = nullptr;
  };

  // A user and a password in the URL are sent as basic authentication.
  static absl::StatusOr<std::unique_ptr<HttpClient>> For(const std::string& url,
                                                         const std::string& token = "",
                                                         Proxy proxy = Proxy::kNone);
  ~HttpClient();

  absl::StatusOr<std::string> Send(const Request& request);
  absl::Status PostJson(const std::string& path, const std::string& body);

  // How many seconds the last answer asked to wait, or 0.
  double retry_after() const;

  // From any thread: ends the request in flight, within a second, and all later ones.
  void Interrupt();

  // The scheme, host and port. The rest of a URL is often a secret.
  const std::string& name() const;
  const Url& url() const;

 private:
  struct State;
  explicit HttpClient(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwatch
