#include "daemon/ingest/server.h"

#include <grpc/support/log.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "daemon/file_lock.h"
#include "daemon/ingest/stream.h"
#include "daemon/log.h"
#include "gradwatch/v1/ingest.grpc.pb.h"
#include "kernels/status.h"

#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR >= 65
#include "absl/log/globals.h"
#endif

namespace gradwatch::daemon {
namespace {

class Service final : public v1::Ingest::Service {
 public:
  explicit Service(Node& node) : node_(node) {}

  grpc::Status Report(grpc::ServerContext* /*context*/,
                      grpc::ServerReaderWriter<v1::Ack, v1::Batch>* wire) override {
    IngestStream stream(node_);
    for (v1::Batch message; wire->Read(&message);) {
      if (const absl::Status status = stream.Receive(message, Now()); !status.ok()) {
        return Refuse(status);
      }
      if (!wire->Write({})) break;
    }
    return grpc::Status::OK;
  }

 private:
  grpc::Status Refuse(const absl::Status& status) {
    node_.CountRefusal();
    // A line a second at most, so that a broken client cannot fill the log.
    const auto second = static_cast<int64_t>(Now());
    if (last_logged_.exchange(second) != second) {
      Log(absl::StrCat("refused a stream: ", status.message()));
    }
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  }

  Node& node_;
  std::atomic<int64_t> last_logged_ = -1;
};

// gRPC would report a busy port in a page of its own internals.
void SilenceGrpc() {
  if (std::getenv("GRPC_VERBOSITY") != nullptr) return;
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR >= 65
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
#else
  gpr_set_log_function([](gpr_log_func_args*) {});
#endif
}

// gRPC would take over the socket of a running daemon without a word, hence the lock.
absl::StatusOr<FileLock> ClaimSocket(const Address& address) {
  const std::filesystem::path path = address.path;
  GW_RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  GW_RETURN_IF_ERROR(address.CheckPrivate());
  std::error_code error;
  if (exists(path, error) && !is_socket(path, error)) {
    return absl::FailedPreconditionError("it exists and is not a socket");
  }
  return FileLock::Take(address.path + ".lock");
}

}  // namespace

struct IngestServer::State {
  Address address;
  std::optional<FileLock> lock;
  Service service;
  std::unique_ptr<grpc::Server> server;
};

absl::StatusOr<std::unique_ptr<IngestServer>> IngestServer::Start(Address address, Node& node) {
  const auto refuse = [name = address.ToString()](absl::string_view why) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", name, ": ", why));
  };
  std::unique_ptr<State> state(new State{std::move(address), std::nullopt, Service(node), nullptr});
  if (state->address.is_unix()) {
    absl::StatusOr<FileLock> lock = ClaimSocket(state->address);
    if (!lock.ok()) return refuse(lock.status().message());
    state->lock.emplace(*std::move(lock));
  } else if (!state->address.is_loopback()) {
    return refuse("it is not a loopback address, and anyone who reaches it could report");
  }

  SilenceGrpc();
  grpc::ResourceQuota quota;
  quota.SetMaxThreads(kMaxStreams);
  grpc::ServerBuilder builder;
  builder.SetResourceQuota(quota);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  int port = 0;
  builder.AddListeningPort(state->address.Target(), grpc::InsecureServerCredentials(), &port);
  builder.RegisterService(&state->service);
  const mode_t mask = umask(0177);  // The socket is the owner's alone from its first moment.
  state->server = builder.BuildAndStart();
  umask(mask);
  if (!state->server) return refuse("the address is in use, or not allowed");
  if (!state->address.is_unix()) state->address.port = port;
  return std::unique_ptr<IngestServer>(new IngestServer(std::move(state)));
}

IngestServer::IngestServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

IngestServer::~IngestServer() { state_->server->Shutdown(std::chrono::system_clock::now()); }

const Address& IngestServer::address() const { return state_->address; }

}  // namespace gradwatch::daemon
