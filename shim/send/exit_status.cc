#include "shim/send/exit_status.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "shim/send/link.h"

namespace gradwatch::shim {
namespace {

struct EndedRank {
  Address address;
  Hello hello;
  uint64_t sequence;
  Seconds at = Now();
  pid_t pid = getpid();
};

std::atomic<EndedRank*> ended_rank = nullptr;

void AtExit(int status, void* /*argument*/) {
  constexpr Seconds kStillTraining = 60;
  constexpr std::chrono::milliseconds kPatience(500);
  const std::unique_ptr<EndedRank> rank(ended_rank.exchange(nullptr));
  status &= 0xFF;
  if (!rank || status == 0 || status == kStopStatus || rank->pid != getpid() ||
      Now() - rank->at > kStillTraining) {
    return;
  }
  Goodbye goodbye{.interrupted = status == 128 + SIGINT || status == 128 + SIGTERM};
  if (!goodbye.interrupted) {
    goodbye.crash = {absl::StrCat("the process exited with status ", status), WallTime(),
                     rank->sequence};
  }
  const absl::StatusOr<std::unique_ptr<Link>> link = Link::Open(rank->address);
  if (!link.ok() || !(*link)->Poll(kPatience).ok() || !(*link)->ready()) return;
  (*link)->Send({.hello = rank->hello, .goodbye = goodbye});
  (*link)->Poll(kPatience).IgnoreError();
}

}  // namespace

void ReportFailingExit(Address address, Hello hello, uint64_t sequence) {
  // The handler is registered this late so that it runs before gRPC's own objects are destroyed.
  [[maybe_unused]] static const int registered = on_exit(AtExit, nullptr);
  delete ended_rank.exchange(new EndedRank{std::move(address), std::move(hello), sequence});
}

void ForgetExit() { delete ended_rank.exchange(nullptr); }

}  // namespace gradwatch::shim
