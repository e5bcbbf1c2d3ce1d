#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "daemon/node.h"
#include "proto/address.h"

namespace gradwatch::daemon {

// The gRPC server, with a thread for each open stream. Destroying it ends the streams.
class IngestServer {
 public:
  static constexpr int kMaxStreams = 1024;

  static absl::StatusOr<std::unique_ptr<IngestServer>> Start(Address address, Node& node);
  ~IngestServer();

  // With the port that was chosen, if the one asked for was 0.
  const Address& address() const;

 private:
  struct State;
  explicit IngestServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwatch::daemon
