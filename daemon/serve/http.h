#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "daemon/node.h"
#include "proto/address.h"

namespace gradwatch::daemon {

// The daemon's HTTP side, which only reads. It serves on its own threads until it is destroyed.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(Address address, const Node& node,
                                                           const std::string& data_folder);
  ~HttpServer();

  // With the port that was chosen, if the one asked for was 0.
  const Address& address() const;

 private:
  struct State;
  explicit HttpServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwatch::daemon
