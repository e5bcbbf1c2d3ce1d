#pragma once

#include <csignal>
#include <memory>
#include <optional>

#include "daemon/cli/commands.h"
#include "daemon/cli/hook.h"
#include "daemon/cli/terminal.h"
#include "daemon/ingest/server.h"
#include "daemon/live/announcer.h"
#include "daemon/live/archiver.h"
#include "daemon/live/main_loop.h"
#include "daemon/live/node.h"
#include "daemon/push/alertmanagers.h"
#include "daemon/push/herald.h"
#include "daemon/push/webhooks.h"
#include "daemon/serve/http.h"

namespace gradwatch::daemon {

// Puts a Node and its servers together, for `serve` and `run`. The main thread owns it, and keeps
// it ticking by waiting in it.
class Daemon {
 public:
  // Whether a default data folder that is in use gives way to another.
  enum class Defaults { kFixed, kYielding };

  // Blocks the signals that Wait returns, so it comes before any other thread starts.
  static absl::StatusOr<std::unique_ptr<Daemon>> Start(const ServeOptions& options,
                                                       Defaults defaults);

  // One turn of the MainLoop. Returns the signal that came, if any.
  std::optional<siginfo_t> Wait();

  // Ends the streams, closes the steps that were waiting, and tells of what is still due. If the
  // job is over, a rank with no goodbye is lost; otherwise it may report to the next daemon.
  enum class JobIs { kOver, kGoingOn };
  void StopIngest(JobIs job);

  // After StopIngest: gives pushes a few seconds, the archive 20, --on-incident a minute, and
  // Prometheus --linger for one more scrape. SIGINT cuts it short.
  void Linger();

  void NoteLaunch(const Launch& launch);

  // Ticks until no first step waits for the archive.
  void AwaitHeritage();

  const Node& node() const { return *node_; }
  pid_t hook_pid() const { return hook_ ? hook_->pid() : 0; }
  const Address& ingest_address() const { return ingest_->address(); }
  const std::string& url() const { return http_->url(); }
  const std::string& data_folder() const { return data_folder_; }
  const sigset_t& original_signal_mask() const { return loop_.original_signal_mask(); }

 private:
  absl::StatusOr<std::unique_ptr<Store>> OpenStore(const ServeOptions& options, Defaults defaults);
  void Announce(Seconds now);
  absl::Status StartPushing(const ServeOptions& options);
  absl::Status StartHttp(const ServeOptions& options, HttpServer::Options http, Defaults defaults);
  void Report(Seconds now);
  std::optional<Incident> Telling(const Incident& incident, const Attempt& attempt);

  MainLoop loop_;
  std::string data_folder_;
  Seconds linger_ = 0;
  std::optional<Terminal> terminal_;
  Announcer announcer_;
  std::shared_ptr<Node> node_;
  std::unique_ptr<Archiver> archiver_;  // May be null.
  std::unique_ptr<Herald> herald_;
  std::unique_ptr<Alertmanagers> alertmanagers_;
  std::unique_ptr<Webhooks> webhooks_;
  std::unique_ptr<Hook> hook_;  // May be null.
  std::unique_ptr<IngestServer> ingest_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace gradwatch::daemon
