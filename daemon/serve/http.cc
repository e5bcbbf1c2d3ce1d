#include "daemon/serve/http.h"

#include <fcntl.h>
#include <httplib.h>

#include <atomic>
#include <cerrno>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "daemon/serve/metrics.h"
#include "daemon/serve/page.h"

namespace gradwatch::daemon {
namespace {

constexpr size_t kThreads = 16;

void Configure(httplib::Server& server) {
  // The default adds SO_REUSEPORT, with which a second daemon would share the port unnoticed.
  server.set_socket_options([](socket_t socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    fcntl(socket, F_SETFD, FD_CLOEXEC);
  });
  server.new_task_queue = [] { return new httplib::ThreadPool(kThreads); };
  // A connection holds a thread, so an idle one must not be kept for long.
  server.set_keep_alive_max_count(1);
  server.set_keep_alive_timeout(1);
  server.set_read_timeout(2);
  server.set_payload_max_length(0);
}

// From the store, through a connection of its own, so that drawing a page never holds up ingest.
void ServePage(const std::string& data_folder, const httplib::Request& request,
               httplib::Response& response) {
  const auto archive = Archive::Open({data_folder});
  if (!archive.ok()) {
    response.status = 503;
    response.set_content(std::string(archive.status().message()) + "\n", "text/plain");
    return;
  }
  History* shown = nullptr;
  for (const auto& history : (*archive)->attempts()) {
    const auto wanted = [&](const char* key, const std::string& value) {
      return !request.has_param(key) || request.get_param_value(key) == value;
    };
    if (wanted("job", history->row().job) && wanted("attempt", history->row().name))
      shown = history.get();
  }
  response.set_content(RenderPage(shown, archive->get()), "text/html; charset=utf-8");
}

void Route(httplib::Server& server, const Node& node, const std::string& data_folder) {
  server.Get("/", [data_folder](const httplib::Request& request, httplib::Response& response) {
    ServePage(data_folder, request, response);
  });
  server.Get("/metrics", [&node](const httplib::Request&, httplib::Response& response) {
    response.set_content(RenderMetrics(node, Now()), "text/plain; version=0.0.4; charset=utf-8");
  });
  server.Get("/-/healthy", [](const httplib::Request&, httplib::Response& response) {
    response.set_content("healthy\n", "text/plain");
  });
  // This server starts last, so whenever it answers, ranks can connect.
  server.Get("/-/ready", [](const httplib::Request&, httplib::Response& response) {
    response.set_content("ready\n", "text/plain");
  });
}

}  // namespace

struct HttpServer::State {
  Address address;
  httplib::Server server;
  std::thread thread;
  std::atomic<bool> ended = false;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Address address, const Node& node,
                                                              const std::string& data_folder) {
  auto state = std::make_unique<State>();
  Configure(state->server);
  Route(state->server, node, data_folder);
  errno = 0;
  int port = address.port;
  if (port == 0) {
    port = state->server.bind_to_any_port(address.host);
  } else if (!state->server.bind_to_port(address.host, port)) {
    port = -1;
  }
  if (port < 0) {
    const int error = errno;
    return absl::UnavailableError(absl::StrCat(
        "cannot serve HTTP on ", address.ToString(), ": ",
        error == 0 ? "no such host" : std::generic_category().message(error), "; change --http"));
  }
  state->address = std::move(address);
  state->address.port = port;
  state->thread = std::thread([state = state.get()] {
    state->server.listen_after_bind();
    state->ended = true;
  });
  // Until then, stop() would do nothing.
  while (!state->server.is_running() && !state->ended) std::this_thread::yield();
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(state)));
}

HttpServer::HttpServer(std::unique_ptr<State> state) : state_(std::move(state)) {}

HttpServer::~HttpServer() {
  state_->server.stop();
  state_->thread.join();
}

const Address& HttpServer::address() const { return state_->address; }

}  // namespace gradwatch::daemon
