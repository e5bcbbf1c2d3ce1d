#include "daemon/live/main_loop.h"

namespace gradwatch::daemon {

MainLoop::MainLoop() {
  sigemptyset(&signals_);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGCHLD}) {
    // An ignored SIGHUP (nohup) stays ignored.
    struct sigaction action {};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&signals_, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals_, &original_mask_);
  std::signal(SIGCHLD, SIG_DFL);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

std::optional<siginfo_t> MainLoop::AwaitSignal() {
  constexpr timespec kTick = {0, 100'000'000};
  siginfo_t info{};
  return sigtimedwait(&signals_, &info, &kTick) > 0 ? std::optional(info) : std::nullopt;
}

Seconds MainLoop::Tick(Node& node) {
  // A longer tick means that the daemon itself has been paused.
  constexpr Seconds kLongestTick = 1.5;
  if (Now() - last_tick_ > kLongestTick) node.ResetClocks(Now());
  last_tick_ = Now();
  node.Tick(last_tick_);
  return last_tick_;
}

}  // namespace gradwatch::daemon
