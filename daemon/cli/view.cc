#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "daemon/cli/commands.h"
#include "daemon/cli/options.h"
#include "daemon/cli/selection.h"
#include "daemon/live/main_loop.h"

namespace gradwatch::daemon {
namespace {

// Answers one request at a time. An open page asks every second, which is more often than an
// archive changes.
class Viewer {
 public:
  Viewer(Selection selection, std::shared_ptr<Archive> archive)
      : selection_(std::move(selection)), archive_(std::move(archive)) {}

  absl::Status Lend(const HttpServer::Wanted& wanted, const std::function<void(Stores&)>& use) {
    constexpr Seconds kFreshFor = 3;
    const std::lock_guard lock(mutex_);
    if (!archive_ || !stores_ || wanted != wanted_ || Now() - opened_at_ > kFreshFor) {
      stores_.reset();
      const Archive::Query query{wanted.owner, wanted.job, wanted.attempt};
      auto opened =
          OpenAll(selection_, archive_ ? archive_->Find(query) : std::vector<Stores::Source>());
      if (absl::IsNotFound(opened.status())) opened = Stores::Open({});  // A job may yet come.
      if (!opened.ok()) return opened.status();
      stores_ = *std::move(opened);
      wanted_ = wanted;
      opened_at_ = Now();
    }
    use(*stores_);
    return absl::OkStatus();
  }

 private:
  const Selection selection_;
  const std::shared_ptr<Archive> archive_;  // May be null.
  std::mutex mutex_;
  std::unique_ptr<Stores> stores_;
  HttpServer::Wanted wanted_;
  Seconds opened_at_ = 0;
};

}  // namespace

absl::Status View(const Selection& selection, const ServeOptions& options) {
  MainLoop loop;
  absl::StatusOr<HttpServer::Options> http = HttpOptionsOf(options);
  if (!http.ok()) return http.status();
  const auto archive = ArchiveOf(selection);
  if (!archive.ok()) return archive.status();
  if (!*archive) GW_RETURN_IF_ERROR(OpenAll(selection, {}).status());
  Viewer viewer(selection, *archive);
  const auto lend = std::bind_front(&Viewer::Lend, &viewer);
  auto server = HttpServer::Start(*http, lend);
  if (!server.ok() && options.http.empty()) {  // A daemon may have the usual port.
    http->address.port = 0;
    server = HttpServer::Start(*http, lend);
  }
  if (!server.ok()) return server.status();
  Log(absl::StrCat("page at ", (*server)->url(), "/"));
  while (!MainLoop::Ends(loop.AwaitSignal())) {
  }
  return absl::OkStatus();
}

}  // namespace gradwatch::daemon
