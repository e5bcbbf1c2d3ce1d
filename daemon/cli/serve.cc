#include "absl/strings/str_cat.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/daemon.h"
#include "daemon/log.h"

namespace gradwatch::daemon {

absl::Status Serve(const ServeOptions& options) {
  const auto started = Daemon::Start(options, Daemon::Defaults::kFixed);
  if (!started.ok()) return started.status();
  Daemon& daemon = **started;
  Log(absl::StrCat("ranks connect to ", daemon.ingest_address().ToString(), "; metrics at http://",
                   daemon.http_address().ToString(), "/metrics; data in ", daemon.data_folder()));
  for (;;) {
    const std::optional<siginfo_t> signal = daemon.Wait();
    const int number = signal ? signal->si_signo : 0;
    if (number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT) break;
  }
  daemon.StopIngest(Daemon::Job::kMayGoOn);
  return absl::OkStatus();
}

}  // namespace gradwatch::daemon
