#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "daemon/live/node.h"
#include "daemon/views/home.h"
#include "proto/address.h"

namespace gradwatch::daemon {

// The daemon's HTTP side, which only reads. It serves on its own threads until it is destroyed.
class HttpServer {
 public:
  struct Options {
    Address address;  // With its `tls`, HTTPS.
    // Every request but the probes needs the token. With no token, a server on loopback shows
    // stored data only to its own user and to root.
    std::string token;
    bool metrics_only = false;
    std::string data_folder;
    // The host in the home's page URL counts as a name of this server. A home with no page URL gets
    // this server's.
    Home home;
  };

  // What a request for the page asks for. An empty name matches all.
  struct Wanted {
    std::string owner, job, attempt;

    bool operator==(const Wanted&) const = default;
  };
  // Calls `use` with stores that have what is wanted, if any do. Several threads may call at once.
  using Lender =
      std::function<absl::Status(const Wanted&, const std::function<void(Stores&)>& use)>;

  // Only the page and the probes.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Options& options,
                                                           const Lender& lend);

  // AlreadyExists if the port is taken.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Options& options,
                                                           const Node& node);
  ~HttpServer();

  // With the port that was chosen, if the one asked for was 0.
  const std::string& url() const;
  const Home& home() const;

  // When the latest scrape that has been answered began.
  Seconds last_scrape() const;

 private:
  struct State;
  explicit HttpServer(std::unique_ptr<State> state);
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Options& options,
                                                           const Lender& lend, const Node* node);

  std::unique_ptr<State> state_;
};

}  // namespace gradwatch::daemon
