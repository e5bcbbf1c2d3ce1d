#include "daemon/serve/http.h"

#include <fcntl.h>
#include <httplib.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/log.h"
#include "base/status.h"
#include "daemon/live/own_source.h"
#include "daemon/serve/metrics.h"
#include "daemon/serve/peer.h"
#include "daemon/serve/store_api.h"
#include "daemon/views/page.h"
#include "proto/tls.h"

namespace gradwatch::daemon {
namespace {

using httplib::Request;
using httplib::Response;

constexpr size_t kThreads = 64;
// Reading the store is slow, and must leave threads, memory and time for scrapes.
constexpr int kMaxStoreReaders = 8;

void Reply(Response& response, int status, const std::string& text) {
  response.status = status;
  response.set_content(text + "\n", "text/plain; charset=utf-8");
}

// As a bearer token or, for a browser, as the password of any user.
bool HasToken(const Request& request, const std::string& token) {
  const std::string header = request.get_header_value("Authorization");
  std::string given;
  if (header.starts_with("Bearer ")) {
    given = header.substr(header.find(' ') + 1);
  } else if (header.starts_with("Basic ") &&
             absl::Base64Unescape(header.substr(header.find(' ') + 1), &given)) {
    given.erase(0, given.find(':') + 1);
  }
  return given.size() == token.size() &&
         CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0;
}

// "host" or "[::1]", of a Host header or a URL.
std::string HostIn(std::string text) {
  if (const size_t scheme = text.find("://"); scheme != std::string::npos)
    text.erase(0, scheme + 3);
  const size_t end = text.starts_with('[') ? text.find(']') + 1 : text.find_first_of(":/");
  return absl::AsciiStrToLower(text.substr(0, end));
}

// Another site's script can reach a loopback port under that site's name.
bool NamesThisMachine(const Request& request, const HttpServer::Options& options) {
  const std::string host = HostIn(request.get_header_value("Host"));
  const auto address = Address::Parse(host + ":1");
  return (address.ok() && address->is_loopback()) || host == HostIn(options.home.page);
}

void ServePage(const HttpServer::Lender& lend, const Request& request, Response& response) {
  Stretch stretch;
  const uint64_t most_columns = stretch.columns;
  for (const auto& [key, number] : {std::pair{"first", &stretch.first},
                                    {"last", &stretch.last},
                                    {"columns", &stretch.columns}}) {
    if (request.has_param(key) &&
        (!absl::SimpleAtoi(request.get_param_value(key), number) || *number > kMaxSequence)) {
      return Reply(response, 400, "first, last and columns must be whole numbers");
    }
  }
  stretch.columns = std::min(stretch.columns, most_columns);
  const HttpServer::Wanted wanted{request.get_param_value("owner"), request.get_param_value("job"),
                                  request.get_param_value("attempt")};
  const absl::Status status = lend(wanted, [&](Stores& stores) {
    History* shown = nullptr;
    std::vector<History*> all;
    for (const auto& history : stores.attempts()) {
      const AttemptRow& row = all.emplace_back(history.get())->row();
      if (row.MayBelongTo(wanted.owner) && (wanted.job.empty() || wanted.job == row.job) &&
          (wanted.attempt.empty() || wanted.attempt == row.name)) {
        shown = history.get();
      }
    }
    if (request.path == "/") {
      response.set_content(RenderPage(stores, shown, all, PageIs::kLive),
                           "text/html; charset=utf-8");
    } else {
      // The library would compress a body of type JSON, which takes longer than all the rest.
      response.set_content(RenderPageData(stores, shown, all, stretch), "application/octet-stream");
    }
  });
  if (!status.ok()) Reply(response, 503, std::string(status.message()));
}

void ServeQuestion(OwnSource source, const Question& question, const Request& request,
                   Response& response) {
  StoreSource::Arguments arguments;
  if (!absl::SimpleAtoi(request.get_param_value("attempt"), &arguments.attempt) ||
      !absl::SimpleAtoi(request.get_param_value("sequence"), &arguments.sequence) ||
      !absl::SimpleAtoi(request.get_param_value("limit"), &arguments.limit)) {
    return Reply(response, 400, "attempt, sequence and limit must be whole numbers");
  }
  const absl::StatusOr<std::string> answer = AnswerFrom(source, question, arguments);
  if (!answer.ok()) return Reply(response, 503, std::string(answer.status().message()));
  response.set_content(*answer, "application/cbor");
}

}  // namespace

struct HttpServer::State {
  Options options;
  std::unique_ptr<httplib::Server> server;
  int socket = -1;
  int port = 0;
  std::string url;
  std::thread thread;
  std::atomic<bool> ended = false;
  std::atomic<int> store_readers = 0;
  std::atomic<Seconds> last_scrape = 0;

  absl::Status Create();
  void Route(const Lender& lend);
  void RouteToNode(const Node& node);
  void RouteToStore(const std::string& path, httplib::Server::Handler handler);
  // If not, it sends the refusal.
  bool IsForOwner(const Request& request, Response& response) const;
  absl::Status Bind();
};

absl::Status HttpServer::State::Create() {
  if (const std::string& tls = options.address.tls; tls.empty()) {
    server = std::make_unique<httplib::Server>();
  } else {
    const std::string certificate = tls + TlsFiles::kCertificate;
    const std::string key = tls + TlsFiles::kKey;
    server = std::make_unique<httplib::SSLServer>(certificate.c_str(), key.c_str());
    if (!server->is_valid()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--http-tls: ", certificate, " and ", key,
                       " are not a readable certificate and its key"));
    }
  }
  // The default adds SO_REUSEPORT, with which a second daemon would share the port unnoticed.
  server->set_socket_options([this](int listener) {
    const int yes = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    // A connection that sends nothing then waits in the kernel, and not in a thread.
    const int seconds = 30;
    setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof(seconds));
    fcntl(listener, F_SETFD, FD_CLOEXEC);
    socket = listener;
  });
  server->new_task_queue = [] { return new httplib::ThreadPool(kThreads); };
  // A connection holds a thread, so an idle one must not be kept for long.
  server->set_keep_alive_max_count(1);
  server->set_keep_alive_timeout(1);
  server->set_read_timeout(2);
  server->set_payload_max_length(0);
  server->set_tcp_nodelay(true);
  return absl::OkStatus();
}

void HttpServer::State::Route(const Lender& lend) {
  server->set_pre_routing_handler([this](const Request& request, Response& response) {
    if (request.method != "GET" && request.method != "HEAD") {
      Reply(response, 405, "this server only reads");
    } else if (!options.token.empty() && !request.path.starts_with("/-/") &&
               !HasToken(request, options.token)) {
      response.set_header("WWW-Authenticate", "Basic realm=\"gradwatch\"");
      Reply(response, 401, "this daemon needs its token");
    } else {
      return httplib::Server::HandlerResponse::Unhandled;
    }
    return httplib::Server::HandlerResponse::Handled;
  });
  server->Get("/-/healthy", [](const Request&, Response& r) { Reply(r, 200, "healthy"); });
  // This server starts last, so whenever it answers, ranks can connect.
  server->Get("/-/ready", [](const Request&, Response& r) { Reply(r, 200, "ready"); });
  for (const char* route : {"/", "/_page"}) {
    RouteToStore(route, [lend](const Request& request, Response& response) {
      ServePage(lend, request, response);
    });
  }
}

void HttpServer::State::RouteToNode(const Node& node) {
  server->Get("/metrics", [this, &node](const Request&, Response& response) {
    const Seconds now = Now();
    response.set_content(RenderMetrics(node, now, options.home),
                         "text/plain; version=0.0.4; charset=utf-8");
    last_scrape = now;
  });
  for (const Question* question : kQuestions) {
    RouteToStore(kStoreRoute + std::string(question->name),
                 [&node, question](const Request& request, Response& response) {
                   ServeQuestion(OwnSource(node), *question, request, response);
                 });
  }
}

bool HttpServer::State::IsForOwner(const Request& request, Response& response) const {
  if (!options.token.empty() || !options.address.is_loopback()) return true;
  if (!NamesThisMachine(request, options)) {
    Reply(response, 403, "this daemon answers only as localhost; behind a proxy, set --page-url");
    return false;
  }
  const std::optional<uid_t> user = UserOfLocalPeer(request.remote_port, port);
  if (user == geteuid() || user == 0U) return true;
  Reply(response, 403,
        "this daemon shows its data only to its own user; share it with --token-file");
  return false;
}

void HttpServer::State::RouteToStore(const std::string& path, httplib::Server::Handler handler) {
  server->Get(path, [this, serve = std::move(handler)](const Request& request, Response& response) {
    if (options.metrics_only) return Reply(response, 404, "this daemon has --metrics-only");
    if (!IsForOwner(request, response)) return;
    const absl::Cleanup leave = [&] { --store_readers; };
    if (++store_readers > kMaxStoreReaders) return Reply(response, 503, "too many readers");
    serve(request, response);
  });
}

absl::Status HttpServer::State::Bind() {
  Address address = options.address;
  errno = 0;
  if (address.port == 0) {
    address.port = server->bind_to_any_port(address.host);
  } else if (!server->bind_to_port(address.host, address.port)) {
    address.port = -1;
  }
  if (address.port < 0) {
    const int error = errno;
    return absl::Status(
        error == EADDRINUSE ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kUnavailable,
        absl::StrCat("cannot serve HTTP on ", options.address.ToString(), ": ",
                     error == 0 ? "no such host" : std::generic_category().message(error),
                     "; change --http"));
  }
  port = address.port;
  listen(socket, SOMAXCONN);  // The library's backlog is 5.
  url = absl::StrCat(address.tls.empty() ? "http://" : "https://", address.ToString());
  if (options.home.page.empty() && !options.metrics_only) {
    const std::string named = absl::StrCat("//", UrlEncoded(options.home.host), ":");
    options.home.page = absl::StrReplaceAll(url, {{"//0.0.0.0:", named}, {"//[::]:", named}}) + "/";
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Options& options,
                                                              const Node& node) {
  const auto lend = [&node, folder = options.data_folder](const Wanted&, const auto& use) {
    const auto stores = Stores::OpenAround(
        folder, OwnSource::Of(node), [&node](const Checkpoint& each) { return node.Look(each); });
    if (stores.ok()) use(**stores);
    return stores.status();
  };
  return Start(options, lend, &node);
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Options& options,
                                                              const Lender& lend) {
  return Start(options, lend, nullptr);
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Options& options,
                                                              const Lender& lend,
                                                              const Node* node) {
  std::unique_ptr<State> state(new State{options});
  GW_RETURN_IF_ERROR(state->Create());
  state->Route(lend);
  if (node != nullptr) state->RouteToNode(*node);
  GW_RETURN_IF_ERROR(state->Bind());
  if (!options.address.is_loopback() && options.token.empty() && !options.metrics_only) {
    Log("whoever reaches " + state->url + " can read all stored data; see --token-file" +
        (node == nullptr ? "" : " and --metrics-only"));
  }
  state->thread = std::thread([state = state.get()] {
    state->server->listen_after_bind();
    state->ended = true;
  });
  // Until the server runs, stop() would do nothing.
  while (!state->server->is_running() && !state->ended) std::this_thread::yield();
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(state)));
}

HttpServer::HttpServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

HttpServer::~HttpServer() {
  state_->server->stop();
  state_->thread.join();
}

const std::string& HttpServer::url() const { return state_->url; }

const Home& HttpServer::home() const { return state_->options.home; }

Seconds HttpServer::last_scrape() const { return state_->last_scrape; }

}  // namespace gradwatch::daemon
