#include "daemon/cli/daemon.h"

#include <unistd.h>

#include <array>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/log.h"
#include "daemon/cli/options.h"
#include "daemon/cli/selection.h"

namespace gradwatch::daemon {
namespace {

// A person who is tired of waiting. A scheduler and a job's script may each send SIGTERM.
bool IsImpatient(const std::optional<siginfo_t>& signal) {
  return signal && (signal->si_signo == SIGINT || signal->si_signo == SIGQUIT);
}

absl::Status About(const char* flag, const absl::Status& status) {
  return {status.code(), absl::StrCat(flag, ": ", status.message())};
}

// `served` is the HTTP server's URL.
Home HomeOf(const ServeOptions& options, const std::string& served) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  Home home{.host = Printable(name.data()), .page = options.page_url};
  if (home.page.empty() && !options.metrics_only) {
    const std::string named = absl::StrCat("//", UrlEncoded(home.host), ":");
    home.page = absl::StrReplaceAll(served, {{"//0.0.0.0:", named}, {"//[::]:", named}}) + "/";
  }
  return home;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Daemon::OpenStore(const ServeOptions& options,
                                                         Defaults defaults) {
  constexpr int kMaxSiblings = 64;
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
  absl::StatusOr<CheckedOptions> checked = CheckedOptions::From(options);
  if (!checked.ok()) return checked.status();
  HttpServer::Options& http = checked->http;

  auto daemon = std::make_unique<Daemon>();
  daemon->data_folder_ = http.data_folder;
  daemon->terminal_.emplace(stderr, FlagsOf({.data = {http.data_folder}}));
  daemon->linger_ = checked->linger;

  if (!options.on_incident.empty()) {
    auto hook = Hook::For(options.on_incident, daemon->original_signal_mask());
    if (!hook.ok()) return About("--on-incident", hook.status());
    daemon->hook_ = *std::move(hook);
  }

  auto store = daemon->OpenStore(options, defaults);
  if (!store.ok()) return store.status();
  daemon->node_ = std::make_unique<Node>(
      *std::move(store), std::move(checked->config),
      [&announcer = daemon->announcer_](const Incident& incident, bool is_new) {
        announcer.Note(incident, is_new, Now());
      },
      Now());

  auto alertmanagers = Alertmanagers::Open(options.alertmanagers, *daemon->node_);
  if (!alertmanagers.ok()) return About("--alertmanager", alertmanagers.status());
  daemon->alertmanagers_ = *std::move(alertmanagers);

  auto webhooks = Webhooks::Open(options.webhooks, *daemon->node_);
  if (!webhooks.ok()) return About("--webhook", webhooks.status());
  daemon->webhooks_ = *std::move(webhooks);

  auto ingest = IngestServer::Start(checked->ingest, *daemon->node_);
  if (!ingest.ok()) return ingest.status();
  daemon->ingest_ = *std::move(ingest);

  auto server = HttpServer::Start(http, *daemon->node_);
  if (!server.ok() && options.http.empty() && defaults == Defaults::kYielding) {
    http.address.port = 0;
    server = HttpServer::Start(http, *daemon->node_);
  }
  if (!server.ok()) return server.status();
  daemon->http_ = *std::move(server);
  if (!http.address.is_loopback() && http.token.empty() && !http.metrics_only) {
    Log("whoever reaches " + daemon->url() +
        " can read all stored data; see --token-file and --metrics-only");
  }
  Home home = HomeOf(options, daemon->url());
  home.data_flags = FlagsOf({.data = {http.data_folder}});
  daemon->webhooks_->Start(home);
  return daemon;
}

std::optional<siginfo_t> Daemon::Wait() {
  const std::optional<siginfo_t> signal = loop_.AwaitSignal();
  const Seconds now = loop_.Tick(*node_);
  ingest_->Tick(now);
  alertmanagers_->Tick(now);
  Announce(Now());
  if (hook_) hook_->Tick(Now());
  return signal;
}

void Daemon::Announce(Seconds now) {
  for (const auto& [sequence, incident] : announcer_.TakeDue(now)) {
    webhooks_->Announce(incident);
    terminal_->PrintIncident(incident);
    if (hook_) RunHook(incident);
  }
}

void Daemon::RunHook(const Incident& incident) {
  bool ours = true;
  node_->Inspect([&](const Node::View& view) {
    const auto job = view.jobs.find(incident.job);
    if (job == view.jobs.end()) return;
    for (const auto& attempt : job->second.attempts()) {
      if (attempt->row().name == incident.attempt) ours = Hook::IsOurs(incident, attempt->roster());
    }
  });
  if (ours) hook_->Add(incident);
}

void Daemon::StopIngest(JobIs job) {
  // A daemon is often stopped together with its job, or just after it, and must still say so.
  constexpr Seconds kTogether = 1;
  const Seconds start = Now();
  const auto awaits = [&](Seconds waited) {
    return (node_->counters().streams > 0 && waited < kTogether) ||
           (node_->AwaitsRanks() && waited < kTogether + Rank::kLostAfterClose + 0.5);
  };
  while (job == JobIs::kGoingOn && awaits(Now() - start) && !IsImpatient(Wait())) {
  }
  ingest_.reset();
  node_->Flush(Now());
  if (job == JobIs::kOver) node_->Tick(Now() + 2 * Rank::kLostAfterClose);
  Announce(std::numeric_limits<Seconds>::infinity());
}

void Daemon::Linger() {
  constexpr Seconds kForPushes = 5;
  const Seconds start = Now();
  alertmanagers_->Finish(start);
  webhooks_->Hurry();
  const auto awaits = [&](Seconds waited) {
    const bool pushing = !alertmanagers_->idle() || !webhooks_->idle();
    if (hook_) hook_->Tick(Now());
    return (hook_ && !hook_->idle() && waited < Hook::kPatience + 1) ||
           (pushing && waited < std::max(kForPushes, linger_)) ||
           (http_->last_scrape() < start && waited < linger_);
  };
  while (awaits(Now() - start) && !IsImpatient(loop_.AwaitSignal())) {
  }
}

}  // namespace gradwatch::daemon
