#include "daemon/cli/supervisor.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <thread>
#include <utility>
#include <vector>

namespace gradwatch::daemon {
namespace {

// A job may save a checkpoint at such a signal, and go on.
bool IsNotice(int signal) { return signal == SIGUSR1 || signal == SIGUSR2; }

// The topmost processes that have a use for the signal. A launcher with no handler would die.
std::set<pid_t> Takers(int signal, const std::set<pid_t>& roots, const std::set<pid_t>& ranks) {
  const Processes processes;
  std::set<pid_t> takers;
  for (std::vector<pid_t> left(roots.begin(), roots.end()); !left.empty();) {
    const pid_t pid = left.back();
    left.pop_back();
    if (ranks.contains(pid) || Processes::Catches(pid, signal)) {
      takers.insert(pid);
    } else {
      const std::set<pid_t> children = processes.ChildrenOf(pid);
      left.insert(left.end(), children.begin(), children.end());
    }
  }
  return takers.empty() ? roots : takers;
}

}  // namespace

Supervisor::Supervisor(const Child& child) : child_(child) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  StartWitness();
}

Supervisor::~Supervisor() { EndWitness(); }

// The witness blocks every signal, and ends when this process does.
void Supervisor::StartWitness() {
  std::array<int, 2> input = {-1, -1};
  if (pipe2(input.data(), O_CLOEXEC) != 0) return;
  const int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
  sigset_t all;
  sigfillset(&all);
  if (Spawn({"cat"}, environ, all, Pipes{input[0], nowhere}, witness_) != 0) witness_ = 0;
  close(nowhere);
  close(input[0]);
  witness_input_ = input[1];
}

void Supervisor::EndWitness() {
  close(std::exchange(witness_input_, -1));
  if (witness_ == 0) return;
  kill(witness_, SIGKILL);
  waitpid(std::exchange(witness_, 0), nullptr, 0);
}

bool Supervisor::ReachedAll(int signal) {
  constexpr int kLooks = 10;  // The sender goes from one process to the next.
  for (int look = 0; look < kLooks && witness_ != 0; ++look) {
    if (Processes::HasPending(witness_, signal)) {
      EndWitness();
      StartWitness();
      return true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

std::set<pid_t> Supervisor::roots() const {
  return child_.Poll() ? orphans_ : std::set{child_.pid()};
}

void Supervisor::Send(int signal, const std::set<pid_t>& ranks) const {
  for (const pid_t pid : IsNotice(signal) ? Takers(signal, roots(), ranks) : roots()) {
    kill(pid, signal);
  }
}

void Supervisor::Pass(const siginfo_t& signal, const std::set<pid_t>& ranks) {
  // The command has already had any signal that the terminal sends.
  const bool has_had_it = signal.si_code == SI_KERNEL && !child_.Poll();
  if (signal.si_signo == SIGCHLD || has_had_it || ReachedAll(signal.si_signo)) return;
  passed_.insert(signal.si_signo);
  Send(signal.si_signo, ranks);
}

std::optional<Child::Exit> Supervisor::Poll(const std::set<pid_t>& ranks, pid_t other) {
  const std::optional<Child::Exit> exit = child_.Poll();
  const Processes processes;
  const auto is_rank = [&](pid_t pid) { return ranks.contains(pid); };
  // The ranks may not have said who they are yet.
  const bool follows_all = exit && IsNotice(exit->signal) && ranks.empty();
  const bool had_failed = failure_.has_value();
  orphans_.clear();
  for (const pid_t pid : processes.ChildrenOf(getpid())) {
    if (pid == child_.pid() || pid == witness_ || pid == other) continue;
    const bool is_of_job =
        exit && (follows_all || std::ranges::any_of(processes.Under({pid}), is_rank));
    int status = 0;
    if (waitpid(pid, &status, WNOHANG) != pid) {
      if (is_of_job) orphans_.insert(pid);
    } else if (is_of_job && status != 0 && !failure_) {
      failure_ = Child::Exit::From(status);
    }
  }
  if (!exit) return std::nullopt;
  if (orphans_.empty()) {
    const bool was_noticed = had_orphans_ && IsNotice(exit->signal);
    return exit->status() != 0 && !was_noticed ? exit : failure_.value_or(Child::Exit{});
  }
  // A shell dies of the signal that it should have passed on.
  if (!std::exchange(had_orphans_, true) && passed_.contains(exit->signal))
    Send(exit->signal, ranks);
  if (failure_ && !had_failed) Send(SIGTERM, ranks);  // As the launcher would have.
  return std::nullopt;
}

}  // namespace gradwatch::daemon
