#pragma once

#include <chrono>
#include <memory>

#include "absl/status/statusor.h"
#include "proto/address.h"
#include "proto/records.h"

namespace gradwatch::shim {

// One gRPC stream to the daemon, with one batch in flight at most. One thread uses it, and no call
// waits longer than it is told to, whatever the daemon does. After a failure, make a new one.
class Link {
 public:
  static absl::StatusOr<std::unique_ptr<Link>> Open(const Address& address);
  ~Link();

  // Whether a daemon answers there, within two seconds. It is told nothing.
  static absl::Status Ping(const Address& address);

  // Whether the stream is open and every batch has been acknowledged.
  bool ready() const;

  // These two only when ready().
  void Send(const Batch& batch);
  Ack ack() const;  // Of the last batch.

  // Returns when ready(), when the stream fails, or after `timeout`.
  absl::Status Poll(std::chrono::milliseconds timeout);

 private:
  struct Call;
  explicit Link(std::unique_ptr<Call> call);

  std::unique_ptr<Call> call_;
};

}  // namespace gradwatch::shim
