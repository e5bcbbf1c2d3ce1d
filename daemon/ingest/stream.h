#pragma once

#include <optional>

#include "absl/status/status.h"
#include "daemon/ingest/incident_feed.h"
#include "daemon/live/node.h"
#include "proto/codec.h"

namespace gradwatch::daemon {

// One client's stream, apart from its transport. Decoding happens here, outside the Node's lock. A
// batch is taken whole or not at all, and after an error the stream must end.
class IngestStream {
 public:
  explicit IngestStream(Node& node) : node_(node) {}
  IngestStream(const IngestStream&) = delete;
  ~IngestStream();

  absl::Status Receive(v1::Batch& message, Seconds now);

  // What to answer to the batch that has been received.
  Ack Acknowledge();

 private:
  Node& node_;
  std::optional<Node::Connection> connection_;
  IncidentFeed feed_;
  bool asked_what_to_keep_ = false;
};

}  // namespace gradwatch::daemon
