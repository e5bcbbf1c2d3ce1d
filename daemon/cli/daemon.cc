#include "daemon/cli/daemon.h"

#include <limits>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "daemon/cli/options.h"
#include "daemon/cli/selection.h"
#include "daemon/push/speaker.h"

namespace gradwatch::daemon {
namespace {

// Whether a person is tired of waiting. SIGTERM does not count, since a scheduler and a job's
// script may each send it.
bool IsImpatient(const std::optional<siginfo_t>& signal) {
  return signal && (signal->si_signo == SIGINT || signal->si_signo == SIGQUIT);
}

absl::Status About(const char* flag, const absl::Status& status) {
  return {status.code(), absl::StrCat(flag, ": ", status.message())};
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
  if (const auto archive = ArchiveOf({.archive = options.archive}); !archive.ok()) {
    return About("--archive", archive.status());
  }
  PointTo(options.archive.empty() ? Selection{.data = {http.data_folder}}
                                  : Selection{.archive = options.archive},
          http.home);

  auto daemon = std::make_unique<Daemon>();
  daemon->data_folder_ = http.data_folder;
  daemon->terminal_.emplace(stderr, http.home);
  daemon->linger_ = checked->linger;

  if (!options.on_incident.empty()) {
    auto hook = Hook::For(options.on_incident, daemon->original_signal_mask());
    if (!hook.ok()) return About("--on-incident", hook.status());
    daemon->hook_ = *std::move(hook);
  }

  auto store = daemon->OpenStore(options, defaults);
  if (!store.ok()) return store.status();
  daemon->node_ = std::make_shared<Node>(
      *std::move(store), std::move(checked->config),
      [&announcer = daemon->announcer_](const Incident& incident, bool is_new) {
        announcer.Note(incident, is_new, Now());
      },
      Now(), options.archive);
  GW_RETURN_IF_ERROR(daemon->StartPushing(options));

  auto ingest = IngestServer::Start(checked->ingest, *daemon->node_);
  if (!ingest.ok()) return ingest.status();
  daemon->ingest_ = *std::move(ingest);

  GW_RETURN_IF_ERROR(daemon->StartHttp(options, http, defaults));
  daemon->webhooks_->Start(daemon->http_->home());
  daemon->alertmanagers_->Start(std::bind_front(&Daemon::Telling, daemon.get()),
                                daemon->http_->home());
  return daemon;
}

absl::Status Daemon::StartPushing(const ServeOptions& options) {
  auto alertmanagers = Alertmanagers::Open(options.alertmanagers, *node_);
  if (!alertmanagers.ok()) return About("--alertmanager", alertmanagers.status());
  alertmanagers_ = *std::move(alertmanagers);

  auto webhooks = Webhooks::Open(options.webhooks, *node_);
  if (!webhooks.ok()) return About("--webhook", webhooks.status());
  webhooks_ = *std::move(webhooks);

  const auto bucket = [&] {
    return options.archive.empty() ? nullptr : *Bucket::At(options.archive);
  };
  if (!options.archive.empty()) archiver_ = std::make_unique<Archiver>(bucket(), node_);
  const bool has_listeners = hook_ || !options.alertmanagers.empty() || !options.webhooks.empty();
  herald_ = std::make_unique<Herald>(bucket(), node_, has_listeners);
  return absl::OkStatus();
}

// Ranks are better watched with no page than not at all.
absl::Status Daemon::StartHttp(const ServeOptions& options, HttpServer::Options http,
                               Defaults defaults) {
  auto server = HttpServer::Start(http, *node_);
  const bool is_expected = options.http.empty() && defaults == Defaults::kYielding;
  if (absl::IsAlreadyExists(server.status()) || (!server.ok() && is_expected)) {
    if (!is_expected) {
      Log(absl::StrCat(http.address.ToString(), " is in use, so this daemon takes another port, ",
                       "where Prometheus will not find it; change --http"));
    }
    http.address.port = 0;
    server = HttpServer::Start(http, *node_);
  }
  if (!server.ok()) return server.status();
  http_ = *std::move(server);
  return absl::OkStatus();
}

std::optional<siginfo_t> Daemon::Wait() {
  const std::optional<siginfo_t> signal = loop_.AwaitSignal();
  const Seconds now = loop_.Tick(*node_);
  ingest_->Tick(now);
  if (archiver_) archiver_->Tick(now);
  Announce(Now());
  Report(now);
  return signal;
}

void Daemon::NoteLaunch(const Launch& launch) {
  node_->NoteLaunch(launch, Now());
  if (archiver_ && launch.told_to_stop) archiver_->NoteToldToStop(Now());
}

void Daemon::Announce(Seconds now) {
  for (const auto& [sequence, incident] : announcer_.TakeDue(now)) {
    terminal_->PrintIncident(incident);
    herald_->Submit(incident, Now());
  }
}

// Sends the incidents that this node speaks for to the webhooks, Alertmanagers and the hook.
void Daemon::Report(Seconds now) {
  for (const auto& [incident, is_ours, is_elected] : herald_->TakeRulings(Now())) {
    if (!is_ours) {
      webhooks_->LeaveToOthers(incident);
      continue;
    }
    webhooks_->Announce(incident);
    if (hook_) hook_->Add(incident);
    if (is_elected) archiver_->NoteReported(incident);
  }
  // An incident that has yet to be posted is resolved only after its post.
  for (Incident& incident : announcer_.TakeHealed()) {
    if (announcer_.IsDue(incident) || herald_->IsOpen(incident)) {
      announcer_.PutBack(std::move(incident));
    } else {
      webhooks_->Resolve(incident);
    }
  }
  alertmanagers_->Tick(now);
  if (hook_) hook_->Tick(Now());
}

std::optional<Incident> Daemon::Telling(const Incident& incident, const Attempt& attempt) {
  if (herald_->Elects(attempt)) {
    const std::optional<Herald::Ruling> ruling = herald_->RulingOn(incident);
    if (ruling ? herald_->IsOpen(incident) : announcer_.IsDue(incident)) return std::nullopt;
    if (ruling && ruling->is_elected) {
      return ruling->is_ours ? std::optional(ruling->incident) : std::nullopt;
    }
  }
  // Alertmanager makes one notification of the alerts of all nodes that name a rank.
  const bool tells = SpeaksAlone(incident, attempt) || !incident.origin.Named().ranks.empty();
  return tells ? std::optional(incident) : std::nullopt;
}

void Daemon::AwaitHeritage() {
  while (node_->AwaitsHeritage() && !IsImpatient(Wait())) {
  }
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
  AwaitHeritage();
  ingest_.reset();
  node_->Flush(Now());
  if (job == JobIs::kOver) node_->Tick(Now() + 2 * Rank::kLostAfterClose);
  Announce(std::numeric_limits<Seconds>::infinity());
}

void Daemon::Linger() {
  constexpr Seconds kForPushes = 5;
  constexpr Seconds kForArchive = 20;
  const Seconds start = Now();
  if (archiver_) archiver_->Finish();
  bool is_patient = true;
  const auto wait_while = [&](auto awaits) {
    for (Report(Now()); is_patient && awaits(); Report(Now())) {
      is_patient = !IsImpatient(loop_.AwaitSignal());
    }
  };
  wait_while([&] { return !herald_->idle(); });
  const Seconds ruled = Now();
  alertmanagers_->Finish(ruled);
  webhooks_->Hurry();
  wait_while([&] {
    const Seconds waited = Now() - ruled;
    const bool pushing = !alertmanagers_->idle() || !webhooks_->idle();
    return (hook_ && !hook_->idle() && waited < Hook::kPatience + 1) ||
           (pushing && waited < std::max(kForPushes, linger_)) ||
           (archiver_ && !archiver_->idle() && Now() - start < kForArchive) ||
           (http_->last_scrape() < start && Now() - start < linger_);
  });
}

}  // namespace gradwatch::daemon
