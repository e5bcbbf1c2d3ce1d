#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <set>

#include "daemon/cli/child.h"
#include "daemon/cli/processes.h"

namespace gradwatch::daemon {

// The processes of the command of `gradwatch run`. A scheduler may signal this process alone, or
// all of them at once, and either way each gets the signal once. A launcher may die of a signal
// that its ranks survive; they then become this process's children, and the job lasts as long as
// they do.
class Supervisor {
 public:
  // Before `child` is started, with the signals that it passes on blocked.
  explicit Supervisor(const Child& child);
  ~Supervisor();
  Supervisor(const Supervisor&) = delete;

  // `ranks` are the ids that the ranks have given.
  void Pass(const siginfo_t& signal, const std::set<pid_t>& ranks);

  // How the job has ended, if it has. Call it after each SIGCHLD. It leaves the child `other`
  // alone.
  std::optional<Child::Exit> Poll(const std::set<pid_t>& ranks, pid_t other);

  // The command, or the processes that have outlived it.
  std::set<pid_t> roots() const;

 private:
  void StartWitness();
  void EndWitness();
  bool ReachedAll(int signal);
  void Send(int signal, const std::set<pid_t>& ranks) const;

  const Child& child_;
  pid_t witness_ = 0;  // A child that does nothing, so a signal that it has was sent to all.
  int witness_input_ = -1;
  std::set<int> passed_;
  std::set<pid_t> orphans_;
  bool had_orphans_ = false;
  std::optional<Child::Exit> failure_;  // The exit of the first orphan to fail.
};

}  // namespace gradwatch::daemon
