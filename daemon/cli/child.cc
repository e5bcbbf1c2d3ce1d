#include "daemon/cli/child.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace gradwatch::daemon {
namespace {

Child started;  // For the signal handler.

// An uncaught exception, on any thread, ends here. So does a library's failure to start a thread.
[[noreturn]] void OutliveChild(int /*signal*/) {
  constexpr std::string_view kMessage =
      "gradwatch: the daemon has failed, perhaps for want of memory. The command goes on, "
      "unwatched.\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  sigdelset(&blocked, SIGABRT);
  constexpr timespec kTick = {0, 100'000'000};
  for (;;) {
    if (const std::optional<Child::Exit> exit = started.Poll()) _exit(exit->status());
    siginfo_t signal{};
    if (sigtimedwait(&blocked, &signal, &kTick) > 0 && signal.si_signo != SIGCHLD &&
        signal.si_code != SI_KERNEL) {
      kill(started.pid(), signal.si_signo);
    }
  }
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> array(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) array[i] = strings[i].data();
  return array;
}

}  // namespace

int Spawn(std::vector<std::string> command, char* const* environment, const sigset_t& mask,
          std::optional<Pipes> pipes, pid_t& pid) {
  // The command starts with the signals that it would have had without us.
  sigset_t ignored_here;
  sigemptyset(&ignored_here);
  sigaddset(&ignored_here, SIGPIPE);
  sigaddset(&ignored_here, SIGXFSZ);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &mask);
  posix_spawnattr_setsigdefault(&attributes, &ignored_here);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                            (pipes ? POSIX_SPAWN_SETPGROUP : 0));
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  if (pipes) {
    posix_spawn_file_actions_adddup2(&files, pipes->input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, pipes->output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, pipes->output, STDERR_FILENO);
  }
  const int error = posix_spawnp(&pid, command.front().c_str(), &files, &attributes,
                                 Pointers(command).data(), environment);
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  return error;
}

Child::Exit Child::Exit::From(int wait_status) {
  return WIFSIGNALED(wait_status) ? Exit{.signal = WTERMSIG(wait_status)}
                                  : Exit{.code = WEXITSTATUS(wait_status)};
}

std::string Child::Exit::Failure() const {
  if (signal != 0)
    // NOLINTNEXTLINE(concurrency-mt-unsafe): only the main thread comes here.
    return absl::StrCat("was killed by signal ", signal, " (", strsignal(signal), ")");
  return code == 0 ? "" : absl::StrCat("exited with status ", code);
}

int Child::Start(std::vector<std::string> command,
                 const std::map<std::string, std::string>& variables, const sigset_t& mask) {
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "="))))
      environment.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) environment.push_back(absl::StrCat(name, "=", value));
  const int error =
      Spawn(std::move(command), Pointers(environment).data(), mask, std::nullopt, pid_);
  if (error != 0) return error;
  started = *this;
  std::signal(SIGABRT, OutliveChild);
  return 0;
}

std::optional<Child::Exit> Child::Poll() const {
  // The child is never reaped, so that every thread that asks gets the answer.
  siginfo_t info{};
  if (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
    return std::nullopt;
  }
  return info.si_code == CLD_EXITED ? Exit{.code = info.si_status} : Exit{.signal = info.si_status};
}

}  // namespace gradwatch::daemon
