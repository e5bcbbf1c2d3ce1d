#include "daemon/ingest/server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/stat.h>

#include <filesystem>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/file_lock.h"
#include "base/status.h"
#include "daemon/ingest/service.h"
#include "proto/grpc_log.h"
#include "proto/tls.h"

namespace gradwatch::daemon {
namespace {

// gRPC would take over the socket of a running daemon without a word, hence the lock.
absl::StatusOr<FileLock> ClaimSocket(const Address& address, mode_t mode) {
  const std::filesystem::path path = address.path;
  const bool shared = (mode & 077) != 0;
  if (shared && address.path.starts_with(PrivateFolder() + "/")) {
    return absl::InvalidArgumentError("its folder is private; a shared socket needs --listen");
  }
  GW_RETURN_IF_ERROR(MakeFolder(path.parent_path(), shared ? 0755 : 0700));
  GW_RETURN_IF_ERROR(address.CheckPrivate());
  std::error_code error;
  if (exists(path, error) && !is_socket(path, error)) {
    return absl::FailedPreconditionError("it exists and is not a socket");
  }
  return FileLock::Take(address.path + ".lock");
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(
    const IngestServer::Options& options) {
  const Address& address = options.address;
  if (address.tls.empty()) {
    if (address.is_unix() || address.is_loopback() || options.insecure) {
      return grpc::InsecureServerCredentials();
    }
    return absl::PermissionDeniedError(
        "it is not a loopback address, and anyone who reaches it could report; add --listen-tls, "
        "or --listen-insecure");
  }
  if (address.is_unix()) return absl::InvalidArgumentError("--listen-tls is for HOST:PORT");
  const absl::StatusOr<TlsFiles> files = TlsFiles::Read(address.tls);
  if (!files.ok()) return files.status();
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = files->authority;
  tls.pem_key_cert_pairs.push_back({files->key, files->certificate});
  return grpc::SslServerCredentials(tls);
}

void SetLimits(grpc::ServerBuilder& builder) {
  constexpr int kIdleMilliseconds = 10'000;  // For a connection with no stream.
  constexpr int kStreamsOnConnection = 8;    // A shim has one.
  grpc::ResourceQuota quota;
  // Streams that have been ended to make room take a moment to go.
  quota.SetMaxThreads(2 * OpenStreams::kMaxStreams);
  builder.SetResourceQuota(quota);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsOnConnection);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kIdleMilliseconds);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kIdleMilliseconds);
}

// Most of gRPC's cost is in waking threads, so a batch should arrive in few reads.
void Tune(grpc::ServerBuilder& builder) {
  constexpr int kBatchBytes = 1 << 20;
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kBatchBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kBatchBytes);
  // Debian's Abseil has this debugging aid on.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace

struct IngestServer::State {
  Address address;
  std::optional<FileLock> lock;
  IngestService service;
  std::unique_ptr<grpc::Server> server;
};

absl::StatusOr<std::unique_ptr<IngestServer>> IngestServer::Start(const Options& options,
                                                                  Node& node) {
  const Address& address = options.address;
  const auto refuse = [&](absl::string_view why) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", address.ToString(), ": ", why));
  };
  SilenceGrpc(Silence::kAll);
  const auto credentials = CredentialsFor(options);
  if (!credentials.ok()) return refuse(credentials.status().message());
  std::unique_ptr<State> state(
      new State{address, std::nullopt, IngestService(node, options.max_bytes_per_second), nullptr});
  if (address.is_unix()) {
    absl::StatusOr<FileLock> lock = ClaimSocket(address, options.socket_mode);
    if (!lock.ok()) return refuse(lock.status().message());
    state->lock.emplace(*std::move(lock));
  }

  grpc::ServerBuilder builder;
  SetLimits(builder);
  Tune(builder);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  int port = 0;
  builder.AddListeningPort(address.Target(), *credentials, &port);
  builder.RegisterService(&state->service);
  // The socket has its mode from its first moment.
  const mode_t mask = umask(0777 & ~options.socket_mode);
  state->server = builder.BuildAndStart();
  umask(mask);
  if (!state->server) {
    return refuse(absl::StrCat("the address is in use, or not allowed",
                               address.tls.empty() ? "" : ", or the key is not the certificate's"));
  }
  if (!address.is_unix()) state->address.port = port;
  return std::unique_ptr<IngestServer>(new IngestServer(std::move(state)));
}

IngestServer::IngestServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

IngestServer::~IngestServer() { state_->server->Shutdown(std::chrono::system_clock::now()); }

void IngestServer::Tick(Seconds now) { state_->service.Tick(now); }

const Address& IngestServer::address() const { return state_->address; }

}  // namespace gradwatch::daemon
