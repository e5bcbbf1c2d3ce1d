#include "daemon/cli/daemon.h"

#include <cstdlib>
#include <limits>

#include "absl/strings/str_cat.h"

namespace gradwatch::daemon {

std::string DefaultDataFolder() {
  const char* state = std::getenv("XDG_STATE_HOME");
  if (state != nullptr && *state != '\0') return absl::StrCat(state, "/gradwatch");
  const char* home = std::getenv("HOME");
  return absl::StrCat(home != nullptr ? home : ".", "/.local/state/gradwatch");
}

absl::StatusOr<std::unique_ptr<Store>> Daemon::OpenStore(const ServeOptions& options,
                                                         Defaults defaults) {
  constexpr int kMaxSiblings = 64;
  data_folder_ = options.data.empty() ? DefaultDataFolder() : options.data;
  auto store = Store::Open(data_folder_, options.max_store_bytes);
  if (!options.data.empty() || defaults == Defaults::kFixed) return store;
  // The commands read subfolders too, so the data is found all the same.
  for (int i = 2; i <= kMaxSiblings && absl::IsAlreadyExists(store.status()); ++i) {
    store = Store::Open(absl::StrCat(data_folder_, "/run-", i), options.max_store_bytes);
  }
  return store;
}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const ServeOptions& options,
                                                      Defaults defaults) {
  const auto listen =
      options.listen.empty() ? Address::FromEnvironment() : Address::Parse(options.listen);
  if (!listen.ok()) return listen.status();
  auto http = Address::Parse(options.http.empty() ? kDefaultHttp : options.http);
  if (!http.ok() || http->is_unix()) {
    return absl::InvalidArgumentError(
        absl::StrCat("--http takes HOST:PORT, not '", options.http, "'"));
  }

  absl::StatusOr<Config> config = Config::Load(options.config);
  if (!config.ok()) return config.status();
  if (!options.stall_after.empty()) {
    const std::optional<Seconds> seconds = ParseDuration(options.stall_after);
    if (!seconds) {
      return absl::InvalidArgumentError(
          absl::StrCat("--stall-after takes a time such as 120s, not '", options.stall_after, "'"));
    }
    config->SetStallAfter(*seconds);
  }

  auto daemon = std::make_unique<Daemon>();
  sigemptyset(&daemon->signals_);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD}) {
    // An ignored SIGHUP (nohup) stays ignored.
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&daemon->signals_, signal);
  }
  pthread_sigmask(SIG_BLOCK, &daemon->signals_, &daemon->original_mask_);
  std::signal(SIGCHLD, SIG_DFL);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  auto store = daemon->OpenStore(options, defaults);
  if (!store.ok()) return store.status();
  daemon->node_ = std::make_unique<Node>(
      *std::move(store), *std::move(config),
      [&announcer = daemon->announcer_](const Incident& i) { announcer.Note(i, Now()); }, Now());

  auto ingest = IngestServer::Start(*listen, *daemon->node_);
  if (!ingest.ok()) return ingest.status();
  daemon->ingest_ = *std::move(ingest);

  auto server = HttpServer::Start(*http, *daemon->node_, daemon->data_folder_);
  if (!server.ok() && options.http.empty() && defaults == Defaults::kYielding) {
    http->port = 0;
    server = HttpServer::Start(*http, *daemon->node_, daemon->data_folder_);
  }
  if (!server.ok()) return server.status();
  daemon->http_ = *std::move(server);
  return daemon;
}

std::optional<siginfo_t> Daemon::Wait() {
  constexpr timespec kTick = {0, 100'000'000};
  siginfo_t info{};
  const bool signalled = sigtimedwait(&signals_, &info, &kTick) > 0;
  constexpr Seconds kLongestTick = 1.5;
  if (Now() - last_tick_ > kLongestTick) node_->ResetClocks(Now());
  last_tick_ = Now();
  node_->Tick(last_tick_);
  announcer_.PrintDue(terminal_, Now());
  return signalled ? std::optional(info) : std::nullopt;
}

void Daemon::StopIngest(Job job) {
  ingest_.reset();
  node_->Flush(Now());
  if (job == Job::kOver) node_->Tick(Now() + 2 * Rank::kLostAfterClose);
  announcer_.PrintDue(terminal_, std::numeric_limits<Seconds>::infinity());
}

}  // namespace gradwatch::daemon
