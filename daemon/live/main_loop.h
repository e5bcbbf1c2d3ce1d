#pragma once

#include <csignal>
#include <optional>

#include "base/clock.h"
#include "daemon/live/node.h"

namespace gradwatch::daemon {

// The main thread's waiting: for signals, in ticks that let the Node's deadlines fall.
class MainLoop {
 public:
  // Blocks the signals that it waits for, so it comes before any other thread starts.
  MainLoop();

  // Waits a fraction of a second for SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 or SIGCHLD.
  std::optional<siginfo_t> AwaitSignal();

  // Whether it asks the process to end. A job may save a checkpoint at SIGUSR1, and go on.
  static bool Ends(const std::optional<siginfo_t>& signal) {
    return signal && signal->si_signo != SIGCHLD && signal->si_signo != SIGUSR1 &&
           signal->si_signo != SIGUSR2;
  }

  // Call it after each wait. Returns the time.
  Seconds Tick(Node& node);

  const sigset_t& original_signal_mask() const { return original_mask_; }

 private:
  sigset_t signals_{};
  sigset_t original_mask_{};
  Seconds last_tick_ = Now();
};

}  // namespace gradwatch::daemon
