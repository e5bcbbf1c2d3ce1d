#include <sys/resource.h>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/daemon.h"

namespace gradwatch::daemon {

absl::Status Serve(const ServeOptions& options) {
  // The usual limit of 1,024 open files is too low for the streams that the daemon takes.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  const auto started = Daemon::Start(options, Daemon::Defaults::kFixed);
  if (!started.ok()) return started.status();
  Daemon& daemon = **started;
  Log(absl::StrCat("ranks connect to ", daemon.ingest_address().ToString(), "; metrics at ",
                   daemon.url(), "/metrics; data in ", daemon.data_folder()));
  while (!MainLoop::Ends(daemon.Wait())) {
  }
  daemon.StopIngest(Daemon::JobIs::kGoingOn);
  daemon.Linger();
  return absl::OkStatus();
}

}  // namespace gradwatch::daemon
