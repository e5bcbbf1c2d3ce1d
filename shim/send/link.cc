#include "shim/send/link.h"

#include <grpc/grpc.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>

#include "base/status.h"
#include "gradwatch/v1/ingest.grpc.pb.h"
#include "proto/codec.h"
#include "proto/grpc_log.h"
#include "proto/tls.h"

namespace gradwatch::shim {

struct Link::Call {
  grpc::CompletionQueue queue;
  std::unique_ptr<v1::Ingest::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::Batch, v1::Ack>> stream;
  v1::Ack ack;
  grpc::Status status;
  int pending = 0;  // Operations that the queue has yet to hand back.
  bool failed = false;
  bool finishing = false;
};

absl::StatusOr<std::unique_ptr<Link>> Link::Open(const Address& address) {
  // Checked first, so that a job with no daemon never starts gRPC's threads.
  if (absl::Status status = address.CheckPrivate(); !status.ok()) return status;
  if (address.is_unix() && access(address.path.c_str(), W_OK) != 0) {
    return absl::Status(
        errno == EACCES ? absl::StatusCode::kUnauthenticated : absl::StatusCode::kUnavailable,
        std::generic_category().message(errno));
  }
  // Never shut down: that would stop and start those threads at every reconnection.
  static std::once_flag initialised;
  std::call_once(initialised, grpc_init);

  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // A shared pool would carry gRPC's own backoff, which grows to minutes, into the next attempt.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (address.is_unix()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");

  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (!address.tls.empty()) {
    SilenceGrpc(Silence::kInAJob);
    // Read for each connection, so that a renewed certificate is taken up.
    const absl::StatusOr<TlsFiles> files = TlsFiles::Read(address.tls);
    if (!files.ok()) return files.status();
    credentials = grpc::SslCredentials({files->authority, files->key, files->certificate});
  }

  auto call = std::make_unique<Call>();
  call->stub =
      v1::Ingest::NewStub(grpc::CreateCustomChannel(address.Target(), credentials, arguments));
  call->stream = call->stub->AsyncReport(&call->context, &call->queue, call.get());
  call->pending = 1;
  return std::unique_ptr<Link>(new Link(std::move(call)));
}

absl::Status Link::Ping(const Address& address) {
  const absl::StatusOr<std::unique_ptr<Link>> link = Open(address);
  if (!link.ok()) return link.status();
  constexpr std::chrono::seconds kPatience(1);
  GW_RETURN_IF_ERROR((*link)->Poll(kPatience));
  if ((*link)->ready()) (*link)->Send({});
  GW_RETURN_IF_ERROR((*link)->Poll(kPatience));
  return (*link)->ready() ? absl::OkStatus() : absl::DeadlineExceededError("no answer");
}

Link::Link(std::unique_ptr<Call> call) : call_(std::move(call)) {}

Link::~Link() {
  call_->context.TryCancel();
  call_->queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (call_->queue.Next(&tag, &ok)) {
  }
}

bool Link::ready() const { return call_->pending == 0 && !call_->failed; }

void Link::Send(const Batch& batch) {
  v1::Batch message;
  EncodeBatch(batch, message);
  call_->stream->Write(message, call_.get());
  call_->stream->Read(&call_->ack, call_.get());
  call_->pending += 2;
}

Ack Link::ack() const { return DecodeAck(call_->ack); }

absl::Status Link::Poll(std::chrono::milliseconds timeout) {
  Call& call = *call_;
  const gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                             gpr_time_from_millis(timeout.count(), GPR_TIMESPAN));
  while (call.pending > 0) {
    void* tag = nullptr;
    bool ok = false;
    if (call.queue.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) {
      return absl::OkStatus();
    }
    --call.pending;
    call.failed |= !ok;
    if (call.failed && call.pending == 0 && !call.finishing) {
      call.stream->Finish(&call.status, &call);
      call.pending = 1;
      call.finishing = true;
    }
  }
  if (!call.failed) return absl::OkStatus();
  if (call.status.ok()) return absl::UnavailableError("the daemon ended the stream");
  return {static_cast<absl::StatusCode>(call.status.error_code()), call.status.error_message()};
}

}  // namespace gradwatch::shim
