#include "daemon/ingest/stream.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gradwatch/v1/ingest.pb.h"

namespace gradwatch::daemon {
namespace {

// A shim's batch of 1 MiB holds about 10,000 of the smallest steps. An empty step takes two bytes
// on the wire, and far more once decoded.
constexpr size_t kMaxStepsInBatch = 1 << 15;

}  // namespace

IngestStream::~IngestStream() {
  if (connection_) node_.Close(*connection_, Now());
}

absl::Status IngestStream::Receive(v1::Batch& message, Seconds now) {
  if (!connection_ && message.ByteSizeLong() == 0) return absl::OkStatus();  // A ping.
  const absl::StatusOr<Batch> batch = DecodeBatch(message);
  if (!batch.ok()) return batch.status();
  if (batch->hello.has_value() == connection_.has_value()) {
    return absl::InvalidArgumentError("a stream has one hello, in its first batch");
  }
  if (batch->steps.size() > kMaxStepsInBatch) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a batch can have at most ", kMaxStepsInBatch, " steps"));
  }
  const size_t tensors = (connection_ ? connection_->tensors : 0) + batch->tensors.size();
  std::vector<StepRecord> steps;
  size_t summaries = 0;
  for (const std::string& bytes : batch->steps) {
    absl::StatusOr<StepRecord> step = DecodeStep(bytes, tensors);
    if (!step.ok()) return step.status();
    summaries += step->observations.size();
    steps.push_back(*std::move(step));
  }
  if (!connection_) {
    const absl::StatusOr<Node::Connection> connection = node_.Open(*batch->hello, now);
    if (!connection.ok()) return connection.status();
    connection_ = *connection;
  }
  asked_what_to_keep_ = batch->asks_what_to_keep;
  node_.counters().summaries += summaries;
  return node_.Deliver(*connection_, *batch, std::move(steps), now);
}

Ack IngestStream::Acknowledge() {
  Ack ack;
  if (!connection_) return ack;
  node_.WithAttempt(*connection_,
                    [&](Attempt& attempt) { ack = feed_.Tell(attempt, asked_what_to_keep_); });
  return ack;
}

}  // namespace gradwatch::daemon
