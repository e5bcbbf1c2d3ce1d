#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "daemon/live/node.h"
#include "proto/address.h"

namespace gradwatch::daemon {

// The daemon's HTTP side, which only reads. It serves on its own threads until it is destroyed.
class HttpServer {
 public:
  struct Options {
    Address address;  // With its `tls`, HTTPS.
    // All but the probes need it. With none, a server on loopback shows stored data only to its own
    // user and to root.
    std::string token;
    bool metrics_only = false;
    std::string data_folder;
    std::string page_url;  // Its host is a name of this server.
  };

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Options& options,
                                                           const Node& node);
  ~HttpServer();

  // With the port that was chosen, if the one asked for was 0.
  const std::string& url() const;

  // When the latest scrape that has been answered began.
  Seconds last_scrape() const;

 private:
  struct State;
  explicit HttpServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwatch::daemon
